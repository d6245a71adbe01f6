#pragma once

#include <span>
#include <vector>

#include "backend/cpu/matmul.h"
#include "backend/cpu/sketch.h"

namespace nibble::cpu {

// A step's logits. They are computed when someone asks, as the best tokens alone can cost much less.
class Head {
 public:
  Head(const Context& context, Matmul& matmul) : context_(context), matmul_(matmul) {}

  void forget();
  void start(const LogitsOp& op, std::span<const int32_t> output_rows);

  // A tied embedding is the head too.
  void after_looking_up(const CpuMatrix& table, int64_t row) const;

  std::span<const BestToken> best_tokens();
  double share_read() const;
  std::span<const float> all_logits();

  static int64_t scratch_bytes(const WorkShape& work);

 private:
  const float* compute_all();
  float* multiply(const CpuMatrix& matrix);
  void find_best(const float* logits);
  bool find_best_by_sketch();

  const Context& context_;
  Matmul& matmul_;
  const CpuMatrix* matrix_ = nullptr;
  std::optional<Sketch> sketch_;
  // Whoever asked for all the logits of one step is likely to ask for the next step's, after its best tokens.
  // The first step counts as following such a one, so that only greedy decoding pays for a sketch.
  bool all_wanted_ = true;
  bool all_were_wanted_ = true;
  float cap_ = 0;
  int rows_ = 0;
  const float* logits_ = nullptr;
  std::vector<BestToken> best_;
  Memory inputs_;  // normalized
  Memory results_;
};

}  // namespace nibble::cpu
