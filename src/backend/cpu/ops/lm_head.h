#pragma once

#include <map>
#include <span>
#include <vector>

#include "backend/cpu/ops/matmul.h"
#include "backend/cpu/ops/sketch_sampler.h"
#include "parallel/communicator.h"

namespace nibble::cpu {

// From a step's last hidden states to its tokens. The logits wait until it is known what the rows want, as tokens
// alone can cost much less.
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
  enum class Results : uint8_t { nothing, estimates, logits };

  bool may_use_sketch(const SamplingRow& row) const;
  const Sketch* find_sketch(const Sampling& sampling);
  std::vector<int32_t> choose_by_sketch(const Sketch& sketch, const Sampling& sampling);
  float* multiply(const CpuMatrix& matrix, std::span<const int32_t> rows);
  void compute_logits(std::span<const int32_t> rows);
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
  int rows_ = 0;
  std::vector<int32_t> all_rows_;
  Memory inputs_;  // normalized
  Memory results_;
  Results held_ = Results::nothing;  // there, for all the rows
  Memory joined_;
  std::vector<BestToken> best_;                 // of this rank's part; or what the sketch chose
  std::vector<std::span<const float>> logits_;  // for each row that has them
  std::vector<Sampler> samplers_;               // for each thread
  std::vector<SketchSampler> sketch_samplers_;
  std::vector<SampledToken> tokens_;
  std::vector<TopLogprob> top_logprobs_;
  std::vector<float> wanted_logits_;
};

}  // namespace nibble::cpu
