#pragma once

#include <map>
#include <span>
#include <vector>

#include "backend/cpu/ops/matmul.h"
#include "backend/cpu/ops/sampler.h"
#include "backend/cpu/ops/sketch.h"
#include "parallel/communicator.h"

namespace nibble::cpu {

// From a step's last hidden states to its tokens. The logits wait until it is known what the rows want, as the best
// tokens alone can cost much less.
class LmHead {
 public:
  LmHead(const Context& context, Matmul& matmul, Communicator* comm);

  void run(const LogitsOp& op, std::span<const int32_t> output_rows);
  // Valid until the next call, which may be for the same rows.
  StepOutput sample(const Sampling& sampling);

  // A tied embedding is the head too.
  void after_looking_up(const CpuMatrix& table, int64_t row) const;
  double share_read() const;

  static int64_t scratch_bytes(const WorkShape& work, const StepLimits& limits);

 private:
  float* multiply(const CpuMatrix& matrix);
  void compute_logits();
  const Sketch* find_best_by_sketch();
  void join_best();
  void join_logits(const Sampling& sampling);

  const Context& context_;
  Matmul& matmul_;
  Communicator* comm_;
  LogitsOp op_;
  const CpuMatrix* matrix_ = nullptr;
  std::map<const CpuMatrix*, std::optional<Sketch>> sketches_;  // a drafter may have a head of its own
  bool warm_ = false;                                           // the first token does not wait for a sketch to be made
  const Sketch* used_sketch_ = nullptr;
  bool has_best_ = false;
  bool has_logits_ = false;
  int rows_ = 0;
  Memory inputs_;  // normalized
  Memory results_;
  Memory joined_;
  std::vector<BestToken> best_;
  std::vector<std::span<const float>> logits_;  // for each row that has them
  std::vector<Sampler> samplers_;               // for each thread
  std::vector<SampledToken> tokens_;
  std::vector<TopLogprob> top_logprobs_;
  std::vector<float> wanted_logits_;
};

}  // namespace nibble::cpu
