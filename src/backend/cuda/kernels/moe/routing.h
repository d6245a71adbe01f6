#pragma once

#include "backend/cuda/kernels/gemm/products.h"

// Mixture of experts, around its products. Token t's kth choice is row t * choices + k.
namespace nibble::cuda {

struct ExpertChoice {
  RouterMath router;
  Rows logits;
  const float* selection_bias = nullptr;
  const float* expert_factors = nullptr;
  const MatrixView* matrices = nullptr;  // the experts' gates, then their ups, then their downs
  bool some_absent = false;
  const int32_t* live_rows = nullptr;  // the tokens past so many only pad the step, and choose nothing
  int token_count = 0;
  int choices = 0;  // the router's, and any one that every token takes
  int32_t* expert_of_row = nullptr;
  float* weight_of_row = nullptr;

  constexpr int all_experts() const { return router.experts + choices - router.top_k; }
};

void choose_experts(Launcher& launcher, const ExpertChoice& choice);

// Fills in the rest of a routing from its expert_of_row and tile_rows.
void group_rows(Launcher& launcher, const Routing& routing, int rows, int experts);

struct ExpertSum {
  Rows expert_outputs;
  const int32_t* expert_of_row = nullptr;
  const float* weight_of_row = nullptr;  // or none
  int top_k = 0;
  int width = 0;
  Rows output;
  bool accumulate = false;
  Rows shared;  // or none
  Rows shared_logits;
};

void sum_experts(Launcher& launcher, const ExpertSum& sum, int tokens);

}  // namespace nibble::cuda
