#include "quant/sources/dense_source.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "quant/repacker.h"
#include "quant/sources/decode_source.h"

namespace nibble {
namespace {

// What the matrix gives for an input of 1 at `input`, and 0 elsewhere.
void column_of(std::span<const float> weights, const Transforms& transforms, int64_t input, std::span<float> results) {
  const int64_t cols = std::ssize(weights) / std::ssize(results);
  const int64_t run = std::max(transforms.input.size, 1);
  const int64_t col = transforms.input.before + input;
  std::vector<float> unit(run);
  unit[col % run] = transforms.input_factors.empty() ? 1 : transforms.input_factors[input];
  rotate(transforms.input, unit);
  for (int64_t row = 0; row < std::ssize(results); ++row) {
    results[row] = std::inner_product(unit.begin(), unit.end(), &weights[row * cols + col / run * run], 0.0F);
  }
  rotate(transforms.output, results);
}

}  // namespace

DenseSource::DenseSource(const QuantMatrix& matrix, const Encoding& encoding, bool transposed)
    : codes_(encoding.rows * encoding.code_bytes_per_row()) {
  encoding_ = encoding;
  const Repacker repacker(matrix, 8);
  const std::vector<float> weights = decode_rows(repacker, 0, matrix.rows.count);
  const Transforms transforms = repacker.values().transforms();
  std::vector<float> column(matrix.rows.count);
  for (int64_t input = 0; input < matrix.cols.width(); ++input) {
    column_of(weights, transforms, input, column);
    for (int64_t output = 0; output < matrix.rows.width(); ++output) {
      const int64_t at = transposed ? input * encoding.cols + output : output * encoding.cols + input;
      const float value = column[matrix.rows.before + output];
      if (encoding.codes == CodeKind::f32) {
        std::memcpy(&codes_[4 * at], &value, 4);
      } else {
        const uint16_t half = float_to_bf16(value);
        std::memcpy(&codes_[2 * at], &half, 2);
      }
    }
  }
}

void DenseSource::read(int64_t first_row, int64_t rows, const RowBlock& block) const {
  const int64_t stride = encoding_.code_bytes_per_row();
  std::copy_n(&codes_[first_row * stride], rows * stride, block.codes);
}

}  // namespace nibble
