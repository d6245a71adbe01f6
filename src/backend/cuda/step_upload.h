#pragma once

#include <cstdint>

#include "backend/cuda/gpu.h"
#include "backend/cuda/kernels/step_view.h"
#include "backend/step.h"

namespace nibble::cuda {

// A step on the GPU. Its addresses depend only on its numbers of rows and sequences.
struct UploadedStep {
  StepView view;
  const int32_t* live_rows = nullptr;  // how many do not just pad the step
  const int32_t* tokens = nullptr;
  const int32_t* feeds = nullptr;        // for each row, an output row of the step before, or kAbsent
  const int32_t* output_rows = nullptr;  // null if every row has an output
  int outputs = 0;
};

// Sends all that kernels must know about a step in one copy.
class StepUploader {
 public:
  StepUploader(Gpu& gpu, int cache_groups, int64_t bytes);

  // Any `rows` beyond the step's own are padding, each a decoding sequence with an output.
  UploadedStep upload(const Step& step, int rows);

 private:
  Gpu& gpu_;
  int cache_groups_;
  int64_t capacity_;  // in words
  PinnedBytes pinned_;
  std::byte* device_;
  Event sent_;
  std::vector<const StepSequence*> order_;
};

}  // namespace nibble::cuda
