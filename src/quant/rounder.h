#pragma once

#include <cstdint>
#include <span>

#include "quant/encoding.h"

namespace nibble {

// What to quantize to.
struct Scheme {
  CodeKind codes = CodeKind::int4;  // or int8, fp4 or fp8
  ScaleKind scales = ScaleKind::bf16;
  int group = kOneGroupPerRow;
  bool has_zeros = false;
};

// A weight is (code - zero) * scale. The scale is one that the scheme can store, times any global one.
struct GroupScale {
  float scale = 0;
  float zero = 0;
};

// Rounds weights to a scheme's codes.
class Rounder {
 public:
  explicit Rounder(const Scheme& scheme, float global_scale = 1) : scheme_(scheme), global_scale_(global_scale) {}

  // The one that just covers a group's weights.
  GroupScale fit(std::span<const float> weights) const { return scaled(weights, 1); }
  // Clipping a few weights makes the steps finer for the rest. `importance` multiplies each one's squared error.
  GroupScale search(std::span<const float> weights, std::span<const float> importance) const;
  float squared_error(std::span<const float> weights, std::span<const float> importance, const GroupScale& scale) const;

  void encode(std::span<const float> weights, const GroupScale& scale, uint8_t* codes) const;
  float value(uint8_t code, const GroupScale& scale) const;

 private:
  GroupScale scaled(std::span<const float> weights, float factor) const;
  float storable(float scale) const;

  Scheme scheme_;
  float global_scale_;
};

}  // namespace nibble
