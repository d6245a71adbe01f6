#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "models/blocks.h"

namespace nibble::cpu {

// The RoPE angles of one position, which all its heads share.
class RopeAngles {
 public:
  RopeAngles(const Rotary& rotary, const float* frequencies, int position) : rotary_(rotary) {
    for (int pair = 0; pair < rotary.pairs; ++pair) {
      const float angle = static_cast<float>(position) * frequencies[pair];
      cosines_[pair] = std::cos(angle) * rotary.amplitude;
      sines_[pair] = std::sin(angle) * rotary.amplitude;
    }
  }

  void apply(float* head) const {
    if (rotary_.adjacent) {
      turn<2>(head, head + 1);
    } else {
      turn<1>(head, head + rotary_.partner_offset);
    }
  }

 private:
  template <int64_t Stride>
  void turn(float* firsts, float* seconds) const {
    for (int pair = 0; pair < rotary_.pairs; ++pair) {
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
