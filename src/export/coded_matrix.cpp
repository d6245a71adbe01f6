#include "export/coded_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "quant/encoding_choice.h"
#include "quant/matrix_values.h"

namespace nibble {
namespace {

// What turns the value of an integer field into a code.
int code_offset(const QuantMatrix& matrix, CodeKind kind) { return middle_code(kind) - matrix.codes.middle_value(); }

bool keeps_global_scale(const QuantMatrix& matrix) {
  return matrix.codes.element == Element::e2m1 && matrix.scales.element == Element::e4m3;
}

int64_t common_row_block(const StoredModule& module) {
  const int64_t block = module.parts.front().matrix->rows.block;
  const bool whole_blocks = std::ranges::all_of(module.parts, [&](const StoredModule::Part& part) {
    const Axis& rows = part.matrix->rows;
    return part.matrix->codes.element == Element::e4m3 && rows.block == block && rows.step == 1 &&
           rows.first % block == 0 && (rows.count % block == 0 || &part == &module.parts.back());
  });
  return whole_blocks && block != kWholeAxis ? block : 1;
}

CodedMatrix form_of(const MatrixValues& values) {
  const QuantMatrix& matrix = values.matrix();
  if (matrix.has_transforms()) fail("it needs a rotation or input factors at run time");
  const Encoding encoding = planned_encoding(matrix, 1);
  if (matrix.dense() || matrix.table || (encoding.codes == CodeKind::fp8 && matrix.codes.element != Element::e4m3)) {
    fail("its codes are {}", matrix.describe());
  }
  const bool folds = !keeps_global_scale(matrix) && values.global_scale() != 1;
  CodedMatrix coded{.cols = matrix.cols.count,
                    .kind = encoding.codes,
                    .scale_kind = folds ? ScaleKind::f32 : encoding.scales,
                    .group = std::min(matrix.cols.block, matrix.cols.count),
                    .global_scale = folds ? 1 : values.global_scale()};
  for (int64_t col = 0; col < coded.cols && values.scattered(); ++col) {
    coded.column_groups.push_back(static_cast<int32_t>(values.group(col)));
  }
  if (values.scattered() && matrix.groups != coded.groups()) fail("its groups are uneven");
  return coded;
}

void append_scales(const MatrixValues& values, CodedMatrix& coded) {
  const QuantMatrix& matrix = values.matrix();
  const float folded = keeps_global_scale(matrix) ? 1 : values.global_scale();
  for (int64_t row = 0; row < matrix.rows.count; row += coded.row_block) {
    const int64_t grid_row = matrix.rows.stored(row) / matrix.rows.block;
    for (int64_t group = 0; group < coded.groups(); ++group) {
      coded.scales.push_back(matrix.scales.value(grid_row, group) * folded);
      if (!std::isfinite(coded.scales.back())) fail("a scale is not finite, so the export is damaged");
      if (!coded.is_integer()) continue;
      const float zero = (matrix.zeros ? matrix.zeros.value(grid_row, group) : 0) +
                         static_cast<float>(code_offset(matrix, coded.kind));
      if (zero != std::floor(zero) || zero < 0 || zero >= static_cast<float>(1 << code_bits(coded.kind))) {
        fail("a zero point is not one of its codes");
      }
      coded.zeros.push_back(static_cast<uint8_t>(zero));
    }
  }
}

}  // namespace

void CodedMatrix::refine_groups(int64_t finer) {
  const auto spread = [&](auto& grid) {
    auto old = std::exchange(grid, {});
    for (int64_t first = 0; first < std::ssize(old); first += groups()) {
      for (int64_t col = 0; col < cols; col += finer) grid.push_back(old[first + col / group]);
    }
  };
  if (finer == group) return;
  spread(scales);
  spread(zeros);
  group = finer;
}

CodedMatrix read_scales(const StoredModule& module) {
  CodedMatrix coded;
  for (const StoredModule::Part& part : module.parts) {
    const MatrixValues values(*part.matrix);
    const CodedMatrix own = form_of(values);
    if (&part == &module.parts.front()) {
      coded = own;
      coded.rows = module.rows;
      coded.row_block = common_row_block(module);
    } else if (own.global_scale != coded.global_scale) {
      fail("the matrices that it fuses have global scales of their own");
    } else if (own.scale_kind != coded.scale_kind) {
      coded.scale_kind = ScaleKind::f32;
    }
    append_scales(values, coded);
  }
  if (std::ranges::count(coded.zeros, middle_code(coded.kind)) == std::ssize(coded.zeros)) coded.zeros.clear();
  return coded;
}

void read_codes(const StoredModule& module, CodedMatrix& coded, ThreadPool& pool) {
  coded.codes.resize(coded.rows * coded.cols);
  for (uint8_t* codes = coded.codes.data(); const StoredModule::Part& part : module.parts) {
    const QuantMatrix& matrix = *part.matrix;
    std::array<uint8_t, 256> code_of{};
    for (uint32_t field = 0; field < 1U << matrix.codes.bits; ++field) {
      const float value = element_value(matrix.codes.element, matrix.codes.bits, field);
      code_of[field] = coded.is_integer() ? static_cast<int>(value) + code_offset(matrix, coded.kind) : field;
    }
    pool.for_each(matrix.rows.count, [&](int64_t row, int /*thread*/) {
      for (int64_t col = 0; col < coded.cols; ++col) {
        codes[row * coded.cols + col] = code_of[matrix.codes.field(matrix.rows.stored(row), col)];
      }
    });
    codes += matrix.rows.count * coded.cols;
  }
}

}  // namespace nibble
