#include "quant/sources/decode_source.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/numbers.h"

namespace nibble {

float decode_scale(ScaleKind kind, const std::byte* scales, int64_t index) {
  switch (kind) {
    case ScaleKind::f16: return decode_code(CodeKind::f16, scales, index);
    case ScaleKind::bf16: return decode_code(CodeKind::bf16, scales, index);
    case ScaleKind::f32: return decode_code(CodeKind::f32, scales, index);
    case ScaleKind::e4m3: return decode_code(CodeKind::fp8, scales, index);
    case ScaleKind::e8m0: return e8m0_to_float(static_cast<uint8_t>(scales[index]));
    case ScaleKind::none: break;
  }
  return 1;
}

float decode_code(CodeKind kind, const std::byte* codes, int64_t index) {
  const auto nibble = [&] { return static_cast<uint8_t>((codes[index / 2] >> (index % 2 * 4)) & std::byte{15}); };
  switch (kind) {
    case CodeKind::int4:
    case CodeKind::table4: return nibble();
    case CodeKind::fp4: return e2m1_to_float(nibble());
    case CodeKind::int8: return static_cast<uint8_t>(codes[index]);
    case CodeKind::fp8: return e4m3_to_float(static_cast<uint8_t>(codes[index]));
    case CodeKind::bf16: return bf16_to_float(load_unaligned<uint16_t>(codes + 2 * index));
    case CodeKind::f16: return f16_to_float(load_unaligned<uint16_t>(codes + 2 * index));
    case CodeKind::f32: break;
  }
  return load_unaligned<float>(codes + 4 * index);
}

std::vector<float> decode_rows(const MatrixSource& source, int64_t first_row, int64_t rows) {
  const Encoding& encoding = source.encoding();
  const bool integer = encoding.codes == CodeKind::int4 || encoding.codes == CodeKind::int8;
  const std::span<const int32_t> order = source.column_order();
  std::vector<std::byte> codes(encoding.code_bytes_per_row());
  std::vector<std::byte> scales(encoding.scale_bytes_per_row());
  std::vector<uint8_t> zeros(encoding.groups(), integer ? middle_code(encoding.codes) : 0);
  std::vector<float> values(rows * encoding.inputs);
  for (int64_t row = 0; row < rows; ++row) {
    source.read(first_row + row, 1, {codes.data(), scales.data(), zeros.data()});
    if (encoding.codes == CodeKind::bf16 && order.empty()) {  // what is quantized from, in bulk
      for (int64_t col = 0; col < encoding.inputs; ++col) {
        values[row * encoding.inputs + col] = bf16_to_float(load_unaligned<uint16_t>(&codes[2 * col]));
      }
      continue;
    }
    for (int64_t col = 0; col < encoding.cols; ++col) {
      const int64_t input = order.empty() ? col : order[col];
      if (input < 0 || input >= encoding.inputs) continue;
      const int64_t group = encoding.group == kOneGroupPerRow ? 0 : col / encoding.group;
      float code = decode_code(encoding.codes, codes.data(), col) - static_cast<float>(zeros[group]);
      if (encoding.codes == CodeKind::table4) code = source.table()[static_cast<size_t>(code)];
      const float scale = decode_scale(encoding.scales, scales.data(), group) * source.global_scale();
      values[row * encoding.inputs + input] = code * scale;
    }
  }
  return values;
}

void require_finite(std::span<const float> weights, std::string_view name) {
  if (!std::ranges::all_of(weights, [](float weight) { return std::isfinite(weight); })) {
    fail("{} has a weight that is not finite, so the checkpoint is damaged", name);
  }
}

}  // namespace nibble
