#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/ops/race.h"

namespace nibble::cpu {

inline constexpr float kForbidden = -std::numeric_limits<float>::infinity();

// The first token with a row's largest logit, or kNonFiniteLogits if any logit is not finite.
struct BestToken {
  int32_t token = 0;
  float logit = 0;
};

BestToken first_largest(const Kernels& kernels, std::span<const float> logits);

// The indexes of the `count` largest values, largest first, and the lower index first among equals.
std::vector<int32_t> leaders(std::span<const float> values, size_t count);

// Applies the row's edits and mask.
void constrain(std::span<float> logits, const Sampling& sampling, const SamplingRow& row);

// The least logit that min_p keeps.
float min_p_floor(const SamplingRow& row, float most);

// Holds scratch memory, so each thread needs its own.
//
// float32 draws by the inverse of the cumulative distribution. The fast precision draws by a Race, so that a seed gives
// the same token here as in a SketchSampler.
class Sampler {
 public:
  Sampler(const Kernels& kernels, Precision precision) : kernels_(&kernels), races_(precision == Precision::fast) {}

  // For one of the rows of `sampling`, whose logits are finite. It fills the row's own part of `top_logprobs`.
  SampledToken sample(std::span<const float> logits, const Sampling& sampling, const SamplingRow& row,
                      std::span<TopLogprob> top_logprobs);
  // From logits that are already constrained.
  int32_t choose(std::span<const float> logits, const SamplingRow& row);

 private:
  void weigh(std::span<const float> logits, float most, float temperature);
  float block_mass(size_t start, float floor) const;
  double mass(float floor) const;
  int32_t pick(float floor, double target) const;
  int32_t winner(float floor, double mass);
  SampledToken score(std::span<const float> logits, int32_t token, std::span<TopLogprob> top);

  const Kernels* kernels_;
  bool races_;
  Race race_;
  std::vector<float> constrained_;
  std::span<const float> logits_;  // that were weighed
  std::vector<float> weights_;     // 1 for the likeliest token
};

}  // namespace nibble::cpu
