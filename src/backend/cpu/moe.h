#pragma once

#include <vector>

#include "backend/cpu/matmul.h"

namespace nibble::cpu {

struct CpuExperts final : ExpertSet {
  std::vector<Expert> experts;
  int64_t widest = 0;  // between an expert's gate and its down projection
  int64_t output_width = 0;
};

// Routes each token, and runs each expert once over all the tokens that chose it.
class Moe {
 public:
  Moe(const Context& context, Matmul& matmul) : context_(context), matmul_(matmul) {}

  void run(const ExpertsOp& op, int rows);

  static int64_t scratch_bytes(const WorkShape& work);

 private:
  struct Choice {
    int32_t expert = 0;
    float weight = 0;
  };

  static void route(const ExpertsOp& op, const float* logits, Choice* choices);
  void sort_by_expert(const CpuExperts& set, int top_k);
  void run_wave(const ExpertsOp& op, const float* inputs, int first, int count);

  const Context& context_;
  Matmul& matmul_;
  std::vector<Choice> choices_;  // [rows, top_k]
  // The choices of experts that live here, in order of expert.
  std::vector<int32_t> experts_;
  std::vector<int32_t> rows_;
  std::vector<float> weights_;
  std::vector<int32_t> starts_;
  std::vector<Product> gated_;
  std::vector<Product> downs_;
  Memory inputs_;
  Memory activated_;
  Memory results_;
};

}  // namespace nibble::cpu
