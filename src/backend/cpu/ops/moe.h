#pragma once

#include <vector>

#include "backend/cpu/ops/lora.h"

namespace nibble::cpu {

// Mixture of experts. Routes each token, and runs each expert once over all the tokens that chose it.
class Moe {
 public:
  Moe(const Context& context, Lora& lora) : context_(context), lora_(lora) {}

  void run(const MoeOp& op, int rows);

  static int64_t scratch_bytes(const WorkShape& work, const StepLimits& limits);

 private:
  struct Choice {
    int32_t expert = 0;
    float weight = 0;
  };

  void route(const MoeOp& op, const float* logits, Choice* choices) const;
  void sort_by_expert(const MoeOp& op);
  void run_wave(const MoeOp& op, const float* inputs, int first, int count);

  const Context& context_;
  Lora& lora_;
  std::vector<Choice> choices_;  // [rows, top_k]
  // The choices of experts that live here, in order of expert.
  std::vector<int32_t> experts_;
  std::vector<int32_t> rows_;
  std::vector<float> weights_;
  std::vector<int32_t> starts_;
  std::vector<AdaptedProduct> gated_;
  std::vector<AdaptedProduct> downs_;
  Memory inputs_;
  Memory activated_;
  Memory results_;
};

}  // namespace nibble::cpu
