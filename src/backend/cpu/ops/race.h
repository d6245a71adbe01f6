#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace nibble::cpu {

// The Gumbel-max trick, as an exponential race. Each token draws a distance and runs it at the speed of its weight, and
// the first to arrive is a sample. A bound on a token's weight is then enough to show that it has lost.
class Race {
 public:
  void start(uint64_t random, int64_t tokens);

  double time(int32_t token, float weight) const { return distance(token) / weight; }
  // Those whose time is under `limit`, in the order of their numbers. Valid until the next call.
  std::span<const int32_t> arrivals(std::span<const float> weights, double limit);

 private:
  uint64_t draw(int64_t index) const;
  double distance(int32_t token) const;

  uint64_t key_ = 0;
  std::vector<uint16_t> leading_bits_;  // of each token's uniform number. Few tokens need the others
  std::vector<int32_t> arrivals_;
};

}  // namespace nibble::cpu
