#pragma once

#include <vector>

#include "backend/cpu/ops/attention.h"
#include "backend/cpu/ops/matmul.h"

namespace nibble::cpu {

// MLA, as attention over one KV head between two products for each head.
class LatentAttention {
 public:
  LatentAttention(const Context& context, Matmul& matmul, Attention& attention)
      : context_(context), matmul_(matmul), attention_(attention) {}

  void run(const LatentAttentionOp& op, const Step& step);

  static int64_t scratch_bytes(const WorkShape& work, const StepLimits& limits);

 private:
  // Rows in which each head has a run of columns.
  struct HeadRows {
    float* data = nullptr;
    int64_t stride = 0;
    int head_stride = 0;
  };

  void multiply_heads(std::span<const MatrixRef> matrices, const HeadRows& from, const HeadRows& to, int rows);

  const Context& context_;
  Matmul& matmul_;
  Attention& attention_;
  std::vector<Product> products_;
  Memory absorbed_;
};

}  // namespace nibble::cpu
