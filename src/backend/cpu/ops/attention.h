#pragma once

#include <vector>

#include "backend/cpu/ops/kv_cache.h"

namespace nibble::cpu {

class Attention {
 public:
  explicit Attention(const Context& context);

  void run(const AttentionOp& op, const Step& step);
  // Once the cache is written: replaces rows of scaled and rotated queries with their results.
  void attend_in_place(const AttentionOp& op, const Step& step, float* rows, int64_t stride);

  static int64_t scratch_bytes(const WorkShape& work);

 private:
  // Some consecutive rows of a sequence, with all the q heads of one KV head.
  struct Task {
    const StepSequence* sequence = nullptr;
    int first_token = 0;  // within the sequence's rows
    int tokens = 0;
    int kv_head = 0;
  };

  // The running softmaxes of a task's queries over one part of the context.
  struct Partial {
    QueryState* states = nullptr;
    float* sums = nullptr;
  };

  void prepare_row(const AttentionOp& op, const StepSequence& sequence, int token) const;
  void list_tasks(const AttentionOp& op, const Step& step);
  int count_parts() const;
  void attend(const AttentionOp& op, const Task& task, int part, int parts, const Partial& partial,
              Memory& scratch) const;
  void finish(const AttentionOp& op, const Task& task, std::span<const Partial> partials) const;

  const Context& context_;
  const Step* step_ = nullptr;
  float* rows_ = nullptr;
  int64_t stride_ = 0;
  std::vector<Task> tasks_;
  std::vector<Partial> partials_;
  Memory partial_memory_;
  std::vector<Memory> query_scratch_;  // for each thread
};

}  // namespace nibble::cpu
