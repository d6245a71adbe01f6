#include "backend/cpu/ops/race.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/numbers.h"

namespace nibble::cpu {

// SplitMix64
uint64_t Race::draw(int64_t index) const { return mix_bits(key_ + static_cast<uint64_t>(index) * 0x9E3779B97F4A7C15); }

void Race::start(uint64_t random, int64_t tokens) {
  key_ = mix_bits(random);
  const int64_t draws = ceil_div(tokens, 4);
  leading_bits_.resize(4 * draws);
  for (int64_t index = 0; index < draws; ++index) {
    const uint64_t bits = draw(index);
    std::memcpy(&leading_bits_[4 * index], &bits, sizeof(bits));
  }
}

double Race::distance(int32_t token) const {
  const uint64_t bits = uint64_t{leading_bits_[token]} << 37 | draw(-1 - token) >> 27;
  return -std::log1p(static_cast<double>(bits) * -0x1p-53);
}

std::span<const int32_t> Race::arrivals(std::span<const float> weights, double limit) {
  constexpr int32_t kRun = 32;
  // A distance is longer than its uniform number. The rest is room for rounding.
  const auto reach = static_cast<float>(limit * 0x1.001p16);
  const auto may_arrive = [reach, bits = leading_bits_.data(), speeds = weights.data()](int32_t token) {
    return static_cast<float>(bits[token]) < reach * speeds[token];
  };
  const auto count = static_cast<int32_t>(weights.size());
  arrivals_.clear();
  for (int32_t first = 0; first < count; first += kRun) {
    const int32_t end = std::min(first + kRun, count);
    int found = 0;
    for (int32_t token = first; token < end; ++token) found += may_arrive(token) ? 1 : 0;
    for (int32_t token = first; found != 0; ++token) {
      if (!may_arrive(token)) continue;
      --found;
      if (time(token, weights[token]) < limit) arrivals_.push_back(token);
    }
  }
  return arrivals_;
}

}  // namespace nibble::cpu
