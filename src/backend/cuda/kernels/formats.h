#pragma once

#include "backend/cuda/layout.h"

namespace nibble::cuda {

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
  static constexpr bool kScaled = code_bits(kCodes) <= 8;
  static constexpr int kMostBytes = kCodeBytes + (kScaled ? kGroups * kTileRows * 5 : 0);  // float32 scales, and zeros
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
