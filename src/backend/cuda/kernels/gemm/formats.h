#pragma once

#include "backend/cuda/layout.h"

namespace nibble::cuda {

// A code becomes a bf16 operand with no more than a shift and a mask: its bits land in the subnormals and just above,
// where they stand for its value times 2 to this power. Whoever multiplies by it makes up for that.
constexpr int raw_exponent(CodeKind codes) {
  switch (codes) {
    case CodeKind::int4:
    case CodeKind::int8: return -133;
    case CodeKind::fp4: return -126;
    case CodeKind::fp8: return -120;
    default: return 0;
  }
}

constexpr float power_of_two(int exponent) {
  float power = 1;
  for (; exponent > 0; --exponent) power *= 2;
  for (; exponent < 0; ++exponent) power /= 2;
  return power;
}

constexpr uint32_t bf16_pair_power_of_two(int exponent) { return static_cast<uint32_t>(exponent + 127) * 0x00800080; }

// What an inner loop is compiled for. With a kind of scale, it serves that one layout. Without, it serves any kind,
// and also units with fewer groups, whose scales it reads more than once.
template <CodeKind kCodeKind, int kGroupCount, ScaleKind kScaleKind = ScaleKind::none>
struct Format {
  static constexpr CodeKind kCodes = kCodeKind;
  static constexpr int kGroups = kGroupCount;
  static constexpr ScaleKind kScales = kScaleKind;
  static constexpr int kSteps = unit_cols(kCodes) / kStepCols;
  static constexpr int kGroupSteps = kSteps / kGroups;
  static constexpr int kStepWords = words_per_step(kCodes);
  static constexpr int kCodeBytes = unit_code_bytes(kCodes);
  static constexpr int kRawExponent = raw_exponent(kCodes);
  // A lane's second row of int4 codes is left four bits up, which saves a shift.
  static constexpr int kSecondRowShift = kCodes == CodeKind::int4 ? 4 : 0;
  static constexpr bool kInteger = kCodes == CodeKind::int4 || kCodes == CodeKind::int8;
  static constexpr bool kScaled = code_bits(kCodes) <= 8;
  // The others are not worth the time that Hopper's own kernels take to compile.
  static constexpr bool kCommon = (kGroups < 8 || kScales != ScaleKind::none) && kCodes != CodeKind::f32;
};

// Calls body(Format) with the format that suits a layout. Only the common layouts have one of their own.
template <class Body>
constexpr auto with_format(const UnitLayout& layout, const Body& body) {
  using enum CodeKind;
  const CodeKind codes = layout.codes;
  const int groups = layout.groups;
  if (codes == int4 && groups == 1) return body(Format<int4, 1>{});
  if (codes == int4 && groups <= 4) return body(Format<int4, 4>{});
  if (codes == bf16) return body(Format<bf16, 1>{});
  if (codes == fp4 && groups == 4 && layout.scales == ScaleKind::e8m0) return body(Format<fp4, 4, ScaleKind::e8m0>{});
  if (codes == fp4 && groups == 8 && layout.scales == ScaleKind::e4m3) return body(Format<fp4, 8, ScaleKind::e4m3>{});
  if (codes == int8 && groups == 1) return body(Format<int8, 1>{});
  if (codes == fp8 && groups == 1) return body(Format<fp8, 1>{});
  if (codes == int4) return body(Format<int4, 8>{});
  if (codes == fp4) return body(Format<fp4, 8>{});
  if (codes == int8) return body(Format<int8, 8>{});
  if (codes == fp8) return body(Format<fp8, 8>{});
  if (codes == table4) return body(Format<table4, 8>{});
  if (codes == f16) return body(Format<f16, 1>{});
  return body(Format<f32, 1>{});
}

constexpr bool is_common(const UnitLayout& layout) {
  return with_format(layout, []<class F>(F /*format*/) { return F::kCommon; });
}

}  // namespace nibble::cuda
