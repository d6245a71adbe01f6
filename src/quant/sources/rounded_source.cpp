#include "quant/sources/rounded_source.h"

#include <algorithm>
#include <numeric>

#include "quant/rounder.h"
#include "quant/sources/decode_source.h"

namespace nibble {

Encoding rounded_encoding(int64_t rows, int64_t inputs, CodeKind codes, int column_multiple) {
  const int group = codes == CodeKind::fp8 ? kOneGroupPerRow : codes == CodeKind::int8 && inputs % 128 == 0 ? 128 : 64;
  return {codes,
          ScaleKind::bf16,
          false,
          group,
          rows,
          inputs,
          round_up(inputs, std::lcm(column_multiple, std::max(group, 1)))};
}

RoundedSource::RoundedSource(const QuantMatrix& matrix, const Encoding& encoding)
    : stored_(matrix, 8), name_(matrix.codes.name) {
  encoding_ = encoding;
}

void RoundedSource::read(int64_t first_row, int64_t rows, const RowBlock& block) const {
  const Rounder rounder({encoding_.codes, encoding_.scales, encoding_.group});
  const int64_t group = encoding_.cols / encoding_.groups();
  std::vector<uint8_t> codes(encoding_.cols);
  std::byte* scales = block.scales;
  std::byte* to = block.codes;
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    std::vector<float> weights = decode_rows(stored_, row, 1);
    require_finite(weights, name_);
    weights.resize(encoding_.cols);
    for (int64_t first = 0; first < encoding_.cols; first += group) {
      const auto own = std::span(weights).subspan(first, group);
      const GroupScale scale = rounder.fit(own);
      rounder.encode(own, scale, &codes[first]);
      const uint16_t stored = float_to_bf16(scale.scale);
      scales = std::ranges::copy(std::as_bytes(std::span(&stored, 1)), scales).out;
    }
    if (encoding_.codes != CodeKind::int4) {
      to = std::ranges::copy(std::as_bytes(std::span(codes)), to).out;
      continue;
    }
    for (size_t col = 0; col < codes.size(); col += 2) *to++ = static_cast<std::byte>(codes[col] | codes[col + 1] << 4);
  }
}

}  // namespace nibble
