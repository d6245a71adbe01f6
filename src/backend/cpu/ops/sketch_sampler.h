#pragma once

#include <optional>
#include <vector>

#include "backend/cpu/ops/sampler.h"
#include "backend/cpu/ops/sketch.h"

namespace nibble::cpu {

// Chooses the token that a Sampler would, from upper bounds on the logits and a few exact ones. Caps, edits and masks
// all keep a bound a bound. Each thread needs its own.
class SketchSampler {
 public:
  explicit SketchSampler(const Kernels& kernels) : kernels_(&kernels), exact_(kernels, Precision::fast) {}

  // The token and its edited logit. Nothing if that takes too many exact logits, or any value is not finite.
  std::optional<BestToken> choose(SketchedLogits& logits, const Sampling& sampling, const SamplingRow& row);

 private:
  // A token that has been rescored.
  struct Runner {
    int32_t token = 0;
    float logit = 0;
    float weight = 0;
    double time = 0;
    float bound_weight = 0;  // by which it arrived, or infinity for a leader
    double chance = 1;       // that it would have been rescored by now
  };

  enum class Nucleus : uint8_t { inside, outside, unsure };

  bool rescore(std::span<const int32_t> tokens);
  bool rescore_leaders(size_t count);
  std::optional<BestToken> run_race(const SamplingRow& row, float most);
  void time_runners(size_t first, float most, float temperature);
  Nucleus place(float logit, float floor, double top_p, double limit) const;

  const Kernels* kernels_;
  Sampler exact_;
  Race race_;
  SketchedLogits* source_ = nullptr;
  std::vector<LogitEdit> edits_;  // in order of token
  std::vector<float> logits_;     // bounds, but for the runners
  std::vector<bool> rescored_;
  std::vector<float> weights_;  // of the bounds
  std::vector<Runner> runners_;
  std::vector<float> scratch_;
};

}  // namespace nibble::cpu
