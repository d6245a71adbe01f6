#pragma once

#include <map>

#include "backend/cuda/ops/matmul.h"

namespace nibble::cuda {

// The ops that mix a sequence's tokens: both kinds of attention, and recurrent layers.
class Mixers {
 public:
  Mixers(Gpu& gpu, Precision precision, const Program& program, const Storage& storage, const Matmul& matmul,
         const ScratchSizes& sizes);

  void run(const AttentionOp& op, const StepView& step);
  void run(const LatentAttentionOp& op, const StepView& step);
  void run(const RecurrentOp& op, const StepView& step);

 private:
  Gpu& gpu_;
  bool plain_;
  const Storage& storage_;
  const Matmul& matmul_;
  ScratchArea scratch_;
  std::map<const LatentAttentionOp*, const MatrixView*> head_matrices_;  // the key_ups, then the value_ups
};

}  // namespace nibble::cuda
