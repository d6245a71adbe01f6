#pragma once

#include <span>
#include <vector>

#include "backend/cuda/costs.h"
#include "backend/cuda/kernels/sampling/sampling.h"
#include "backend/cuda/ops/all_reduce.h"

namespace nibble::cuda {

// Turns a step's logits into what its rows want back. Only that reaches the host.
class Sampler {
 public:
  // `all_reduce` is null when there is one rank.
  Sampler(Gpu& gpu, AllReduce* all_reduce, int max_rows, const ScratchSizes& sizes);

  // Where the head is to put `tokens` logits for each row.
  Rows logits_for(const LogitsOp& op, int tokens, int rows);
  void begin_step() { has_best_ = false; }
  void sample(const Sampling& sampling);
  StepOutput output();

  // Likewise for a drafter's head, whose best tokens become drafts.
  Rows draft_logits(int tokens) const { return {shard_.logits.data, tokens, true}; }
  void draft(const DraftOp& op, const Rows& logits, const float* token_offsets, const int32_t* first_draft, int rows);
  std::span<const int32_t> drafts() const {
    return {reinterpret_cast<const int32_t*>(drafts_.get()), size_t{1} * max_rows_};
  }

  // On the GPU of every rank: the token of each row of the last sample(), and after max_rows of them the drafts.
  const float* sampled() const { return sampled_; }

 private:
  // The bytes that a Sampling takes in each area.
  struct Sizes {
    int64_t upload = 0;
    int64_t top_logprobs = 0;
    int64_t logits = 0;
  };

  bool leads() const { return shard_.rank == 0; }
  Sizes sizes_of(const Sampling& sampling) const;
  void reserve(const Sizes& needed);
  int upload(const Sampling& sampling, SampleArgs& args);
  void find_best_tokens(const LogitShard& shard, float cap, int rows);
  void join_logits(SampleArgs& args, int rows, int joined_rows);
  void fetch_logits(const Rows& logits);

  Gpu& gpu_;
  AllReduce* all_reduce_;
  int max_rows_;
  LogitsOp op_;
  LogitShard shard_;
  std::byte* joined_;
  BestSoFar* so_far_;
  BestToken* best_;
  float* sampled_;
  bool has_best_ = false;  // and the logits have been capped
  std::vector<RowTask> tasks_;
  // The upload has a stream of its own, so that it passes while the step's ops still run.
  Stream upload_stream_ = make_stream();
  Event uploaded_ = make_event();
  Event done_ = make_event();
  Sizes reserved_;
  PinnedBytes staged_;
  DeviceBytes received_;
  // Kernels write all but the logits themselves, which saves a copy.
  PinnedBytes tokens_;
  PinnedBytes drafts_;
  PinnedBytes top_logprobs_;
  PinnedBytes logits_;
  StepOutput output_;
};

}  // namespace nibble::cuda
