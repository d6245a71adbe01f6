#pragma once

#include "backend/cpu/context.h"

namespace nibble::cpu {

// Delta nets and Mamba-2, as two parallel jobs: the convolution by runs of channels, and the recurrence by heads.
class Recurrent {
 public:
  Recurrent(const Context& context, int tables)
      : context_(context), tables_(tables), draft_states_(context.pool.size()) {}

  void run(const RecurrentOp& op, const Step& step);

  static int64_t scratch_bytes(const WorkShape& work, const StepLimits& limits);

 private:
  const Context& context_;
  int tables_;
  Memory convolved_;
  std::vector<Memory> draft_states_;  // for each thread
};

}  // namespace nibble::cpu
