#include "quant/rounder.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/numbers.h"

namespace nibble {
namespace {

constexpr float kLargestFp4 = 6;
constexpr float kLargestFp8 = 448;

// Both of these are written so that loops over them vectorize.
float nearest_integer(float value, float highest) {
  return std::min(highest, std::max(0.0F, value)) + 0x1p23F - 0x1p23F;
}

// Adding 2^22 times the value's power of two leaves one bit after its point.
float nearest_fp4(float value) {
  const float size = std::min(kLargestFp4, std::fabs(value));
  const float shift = std::bit_cast<float>(std::bit_cast<uint32_t>(std::max(size, 1.0F)) & 0x7F800000U) * 0x1p22F;
  return std::copysign(size + shift - shift, value);
}

uint8_t fp4_code(float value) {
  const float size = std::fabs(nearest_fp4(value));
  return static_cast<uint8_t>(size <= 2 ? 2 * size : std::min(size + 2, 7.0F)) | (value < 0 ? 8 : 0);
}

float inverse(const GroupScale& scale) { return std::isnormal(scale.scale) ? 1 / scale.scale : 0; }
float highest_code(CodeKind codes) { return static_cast<float>((1 << code_bits(codes)) - 1); }

template <class Nearest>
float sum_squares(std::span<const float> weights, std::span<const float> importance, const Nearest& nearest) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t at = 0; at < weights.size(); ++at) {
    const float error = nearest(weights[at]) - weights[at];
    sum += importance[at] * error * error;
  }
  return sum;
}

}  // namespace

float Rounder::storable(float scale) const {
  switch (scheme_.scales) {
    case ScaleKind::bf16: return bf16_to_float(float_to_bf16(scale));
    case ScaleKind::f16: return f16_to_float(float_to_f16(scale));
    case ScaleKind::e4m3:
      return e4m3_to_float(std::max<uint8_t>(float_to_e4m3(scale / global_scale_), 1)) * global_scale_;
    default: return scale;
  }
}

GroupScale Rounder::scaled(std::span<const float> weights, float factor) const {
  float low = 0;
  float high = 0;
#pragma omp simd reduction(min : low) reduction(max : high)
  for (size_t at = 0; at < weights.size(); ++at) {  // NOLINT(modernize-loop-convert): for the pragma
    low = weights[at] < low ? weights[at] : low;
    high = weights[at] > high ? weights[at] : high;
  }
  if (scheme_.codes == CodeKind::fp4 || scheme_.codes == CodeKind::fp8) {
    return {storable(factor * std::max(high, -low) / (scheme_.codes == CodeKind::fp4 ? kLargestFp4 : kLargestFp8))};
  }
  // The largest weight takes the lowest code, which has no positive twin. So the scale may be negative.
  const auto middle = static_cast<float>(middle_code(scheme_.codes));
  if (!scheme_.has_zeros) return {storable(factor * -(high > -low ? high : low) / middle), middle};
  const float highest = highest_code(scheme_.codes);
  const float step = (high - low) / highest;
  return {storable(factor * step), step == 0 ? middle : nearest_integer(-low / step, highest)};
}

GroupScale Rounder::search(std::span<const float> weights, std::span<const float> importance) const {
  // FP4's steps are finest in the middle of its range, so a larger scale can be better too.
  static constexpr std::array kIntegerFactors = {1.14F, 1.09F, 1.04F, 0.97F, 0.94F, 0.91F,
                                                 0.88F, 0.84F, 0.8F,  0.75F, 0.7F,  0.64F};
  static constexpr std::array kFp4Factors = {0.8F, 0.9F, 1.1F, 1.2F, 1.35F, 1.5F, 1.65F};
  GroupScale best = fit(weights);
  if (code_bits(scheme_.codes) != 4) return best;
  float least = squared_error(weights, importance, best);
  for (const float factor : scheme_.codes == CodeKind::fp4 ? std::span<const float>(kFp4Factors) : kIntegerFactors) {
    const GroupScale other = scaled(weights, factor);
    if (const float error = squared_error(weights, importance, other); error < least) {
      best = other;
      least = error;
    }
  }
  return best;
}

float Rounder::squared_error(std::span<const float> weights, std::span<const float> importance,
                             const GroupScale& scale) const {
  const float step = scale.scale;
  const float zero = scale.zero;
  const float factor = inverse(scale);
  const float highest = highest_code(scheme_.codes);
  if (scheme_.codes == CodeKind::fp4) {
    return sum_squares(weights, importance, [=](float weight) { return nearest_fp4(weight * factor) * step; });
  }
  if (scheme_.codes == CodeKind::fp8) {
    return sum_squares(weights, importance,
                       [=](float weight) { return e4m3_to_float(float_to_e4m3(weight * factor)) * step; });
  }
  return sum_squares(weights, importance,
                     [=](float weight) { return (nearest_integer(weight * factor + zero, highest) - zero) * step; });
}

void Rounder::encode(std::span<const float> weights, const GroupScale& scale, uint8_t* codes) const {
  const float factor = inverse(scale);
  if (scheme_.codes == CodeKind::fp4) {
    std::ranges::transform(weights, codes, [=](float weight) { return fp4_code(weight * factor); });
  } else if (scheme_.codes == CodeKind::fp8) {
    std::ranges::transform(weights, codes, [=](float weight) { return float_to_e4m3(weight * factor); });
  } else {
    std::ranges::transform(weights, codes,
                           [factor, zero = scale.zero, highest = highest_code(scheme_.codes)](float weight) {
                             return static_cast<uint8_t>(nearest_integer(weight * factor + zero, highest));
                           });
  }
}

float Rounder::value(uint8_t code, const GroupScale& scale) const {
  if (scheme_.codes == CodeKind::fp4) return e2m1_to_float(code) * scale.scale;
  return (scheme_.codes == CodeKind::fp8 ? e4m3_to_float(code) : static_cast<float>(code) - scale.zero) * scale.scale;
}

}  // namespace nibble
