#pragma once

#include <span>

#include "backend/cuda/kernels/sampling.h"
#include "backend/cuda/ops/matmul.h"
#include "backend/cuda/step_upload.h"

namespace nibble::cuda {

// Works out a step's logits, and keeps them on the GPU until they are asked for.
class LmHead {
 public:
  LmHead(Gpu& gpu, Matmul& matmul, int most_rows, int64_t logit_bytes);

  void run(const LogitsOp& op, const UploadedStep& step);
  // After run() or its replay.
  void draw(const TokenDraw* draws, int rows);

  // These wait for the GPU.
  std::span<const BestToken> best_tokens(size_t rows);
  std::span<const float> all_logits(size_t rows);

 private:
  TokenSearch search() const;

  Gpu& gpu_;
  Matmul& matmul_;
  int most_rows_;
  int64_t logit_bytes_;
  int vocab_ = 0;
  std::byte* logits_;
  BestSoFar* so_far_;
  PinnedBytes best_;  // the kernel writes here itself, which saves a copy
  PinnedBytes host_logits_;
  size_t host_logit_count_ = 0;
};

}  // namespace nibble::cuda
