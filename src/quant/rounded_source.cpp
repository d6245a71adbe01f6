#include "quant/rounded_source.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "quant/decode_source.h"

namespace nibble {

Encoding rounded_encoding(int64_t rows, int64_t inputs, int bits, int column_multiple) {
  const int group = bits == 4 ? 64 : 128;
  const int64_t cols = round_up(inputs, std::lcm(column_multiple, group));
  return {bits == 4 ? CodeKind::int4 : CodeKind::int8, ScaleKind::bf16, false, group, rows, inputs, cols};
}

RoundedSource::RoundedSource(const QuantMatrix& matrix, const Encoding& encoding) : stored_(matrix, 8) {
  encoding_ = encoding;
}

// A group's largest weight takes the lowest code, which has no positive twin. So its scale may be negative.
void RoundedSource::read(int64_t first_row, int64_t rows, const RowBlock& block) const {
  const auto middle = static_cast<float>(middle_code(encoding_.codes));
  std::vector<uint8_t> codes(encoding_.cols);
  std::byte* scales = block.scales;
  for (int64_t row = 0; row < rows; ++row) {
    std::vector<float> weights = decode_rows(stored_, first_row + row, 1);
    weights.resize(encoding_.cols);
    for (int64_t first = 0; first < encoding_.cols; first += encoding_.group) {
      const auto group = std::span(weights).subspan(first, encoding_.group);
      const float largest = std::ranges::max(group, {}, [](float weight) { return std::fabs(weight); });
      const uint16_t scale = float_to_bf16(-largest / middle);
      scales = std::ranges::copy(std::as_bytes(std::span(&scale, 1)), scales).out;
      const float factor = std::isnormal(bf16_to_float(scale)) ? 1 / bf16_to_float(scale) : 0;
      std::ranges::transform(group, codes.begin() + first, [&](float weight) {
        return static_cast<uint8_t>(std::min(2 * middle - 1, std::max(0.0F, weight * factor + middle + 0.5F)));
      });
    }
    std::byte* to = block.codes + row * encoding_.code_bytes_per_row();
    if (encoding_.codes == CodeKind::int8) {
      std::memcpy(to, codes.data(), codes.size());
    } else {
      for (size_t col = 0; col < codes.size(); col += 2) {
        *to++ = static_cast<std::byte>(codes[col] | codes[col + 1] << 4);
      }
    }
  }
}

}  // namespace nibble
