#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "backend/formulas.h"
#include "backend/step.h"

namespace nibble::cpu {

// The RoPE angles of one position, which all its heads share.
class RopeAngles {
 public:
  RopeAngles(const Rotary& rotary, const float* frequencies, int position, const RowPlace& place = {})
      : rotary_(rotary) {
    for (int pair = 0; pair < rotary.pairs; ++pair) {
      const float angle = rope_angle(rotary, frequencies, pair, position, place.shifts.data());
      cosines_[pair] = std::cos(angle) * rotary.amplitude;
      sines_[pair] = std::sin(angle) * rotary.amplitude;
    }
  }

  void apply(float* head) const {
    if (rotary_.adjacent) {
      turn<2>(head, head + 1, 0, rotary_.pairs);
    } else {
      const int offset = rotary_.partner_offset;
      turn<1>(head, head + offset, 0, std::min(offset, rotary_.pairs));
      if (rotary_.pairs > offset) turn<1>(head + offset, head + offset + offset, offset, rotary_.pairs);
    }
  }

 private:
  template <int64_t Stride>
  void turn(float* firsts, float* seconds, int first_pair, int end) const {
    for (int pair = first_pair; pair < end; ++pair) {
      const float first = firsts[pair * Stride];
      const float second = seconds[pair * Stride];
      firsts[pair * Stride] = first * cosines_[pair] - second * sines_[pair];
      seconds[pair * Stride] = second * cosines_[pair] + first * sines_[pair];
    }
  }

  Rotary rotary_;
  std::array<float, kMaxHeadDim / 2> cosines_;
  std::array<float, kMaxHeadDim / 2> sines_;
};

}  // namespace nibble::cpu
