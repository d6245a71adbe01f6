#include "formats/grid.h"

#include "base/error.h"

namespace nibble {

Grid Grid::of(const Tensor& tensor, size_t first_axis, int64_t byte_offset) {
  Grid grid{.tensor = &tensor, .data = tensor.bytes.data() + byte_offset};
  if (tensor.dtype == DType::f4 || tensor.bytes.empty()) grid.refuse("nibble reads no weights of that form");
  // Further axes only subdivide a row: blocks of 16 bytes, or the [R, 1, C, 1] of ModelOpt's scales.
  for (size_t axis = first_axis; axis < tensor.shape.size(); ++axis) {
    (axis == first_axis ? grid.rows : grid.cols) *= tensor.shape[axis];
  }
  grid.col_stride = grid.word_bits() / 8;
  grid.row_stride = grid.cols * grid.col_stride;
  return grid;
}

Plane Grid::packed_along_rows(Element element, int bits, FieldOrder order) const {
  return {.data = data,
          .name = tensor->name.c_str(),
          .line_stride = row_stride,
          .word_stride = col_stride,
          .element = element,
          .order = order,
          .bits = static_cast<uint8_t>(bits),
          .word_bytes = static_cast<uint8_t>(word_bits() / 8)};
}

Plane Grid::packed_down_columns(Element element, int bits, FieldOrder order) const {
  Plane plane = transposed().packed_along_rows(element, bits, order);
  plane.packs_rows = true;
  return plane;
}

Plane Grid::numbers() const {
  switch (dtype()) {
    case DType::u8: return packed_along_rows(Element::unsigned_int, 8);
    case DType::i8:
    case DType::i16:
    case DType::i32: return packed_along_rows(Element::signed_int, word_bits());
    case DType::i64: return packed_along_rows(Element::signed_int, 32);
    case DType::f8_e4m3: return packed_along_rows(Element::e4m3, 8);
    case DType::f8_e8m0: return packed_along_rows(Element::e8m0, 8);
    case DType::f16: return packed_along_rows(Element::f16, 16);
    case DType::bf16: return packed_along_rows(Element::bf16, 16);
    case DType::f32: return packed_along_rows(Element::f32, 32);
    default: refuse(fmt::format("nibble does not implement the type {}", dtype_name(dtype())));
  }
}

Plane Grid::float_list(int64_t count) const {
  if (!is_wide_float(dtype()) || size() != count || (rows != 1 && cols != 1)) {
    refuse(fmt::format("it must be a list of {} floating-point numbers. The weights do not match the config", count));
  }
  return (rows == 1 ? transposed() : *this).numbers();
}

void Grid::refuse(std::string_view reason) const {
  fail("{} in {} is {}, but {}", tensor->name, tensor->file, tensor->form(), reason);
}

}  // namespace nibble
