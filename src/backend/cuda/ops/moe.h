#pragma once

#include <memory>
#include <span>

#include "backend/cuda/kernels/moe/routing.h"
#include "backend/cuda/ops/matmul.h"

namespace nibble::cuda {

std::unique_ptr<GpuExpertSet> make_expert_set(Gpu& gpu, std::span<const Expert> experts);

// Runs an ExpertsOp without asking the GPU anything, so that it can be recorded in a graph.
class Moe {
 public:
  Moe(Gpu& gpu, Precision precision, Matmul& matmul, const ScratchSizes& sizes);

  // `tokens` is on the GPU.
  void run(const ExpertsOp& op, const int32_t* tokens, int token_count);

 private:
  int choose_tile_rows(const GpuExpertSet& set, const RouterMath& router, int tokens) const;

  Gpu& gpu_;
  Precision precision_;
  Matmul& matmul_;
  ScratchArea routing_;
  ScratchArea hidden_;
  ScratchArea outputs_;
};

}  // namespace nibble::cuda
