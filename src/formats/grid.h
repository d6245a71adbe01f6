#pragma once

#include <cstdint>

#include "checkpoint/tensor.h"
#include "quant/plane.h"

namespace nibble {

// A tensor, or one expert's part of a stacked one, seen as rows and columns of words. A list is one column.
struct Grid {
  const Tensor* tensor = nullptr;
  const std::byte* data = nullptr;
  int64_t rows = 1;
  int64_t cols = 1;
  int64_t row_stride = 0;  // in bytes
  int64_t col_stride = 0;

  // The trailing axes of a tensor, from `first_axis` on, starting at `data`.
  static Grid of(const Tensor& tensor, size_t first_axis = 0, int64_t byte_offset = 0);

  DType dtype() const { return tensor->dtype; }
  int word_bits() const { return dtype_bits(dtype()); }
  int64_t size() const { return rows * cols; }
  bool is(int64_t expected_rows, int64_t expected_cols) const { return rows == expected_rows && cols == expected_cols; }

  Grid transposed() const { return {tensor, data, cols, rows, col_stride, row_stride}; }

  // Fields that fill the words of each row, or of each column.
  Plane packed_along_rows(Element element, int bits, FieldOrder order = FieldOrder::stream) const;
  Plane packed_down_columns(Element element, int bits, FieldOrder order = FieldOrder::stream) const;
  // One number in each word, of the tensor's own type.
  Plane numbers() const;
  // Likewise, for a list of `count` F16, BF16 or F32 numbers.
  Plane float_list(int64_t count) const;
  Grid flattened() const { return {tensor, data, 1, size(), size() * col_stride, col_stride}; }

  // "<name> in <file> is <type and shape>, but <reason>"
  [[noreturn]] void refuse(std::string_view reason) const;
};

}  // namespace nibble
