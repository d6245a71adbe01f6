#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/sampling.h"

namespace nibble::cpu {

// Holds scratch memory, so each thread needs its own.
class Sampler {
 public:
  explicit Sampler(const Kernels& kernels) : kernels_(&kernels) {}

  // For one of the rows of `sampling`, whose logits are finite. It fills the row's own part of `top_logprobs`.
  SampledToken sample(std::span<const float> logits, const Sampling& sampling, const SamplingRow& row,
                      std::span<TopLogprob> top_logprobs);

 private:
  int32_t choose(std::span<const float> logits, const Sampling& sampling, const SamplingRow& row);
  void weigh(float most, float temperature);
  float block_mass(size_t start, float floor) const;
  double mass(float floor) const;
  int32_t pick(float floor, double target) const;
  SampledToken score(std::span<const float> logits, int32_t token, std::span<TopLogprob> top);

  const Kernels* kernels_;
  std::vector<float> logits_;
  std::vector<float> weights_;  // 1 for the likeliest token
};

}  // namespace nibble::cpu
