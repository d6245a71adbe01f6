#pragma once

#include <array>
#include <cstdint>

#include "backend/cuda/gpu.h"
#include "backend/cuda/graphs.h"
#include "backend/cuda/kernels/lora/tiles.h"
#include "backend/cuda/kernels/step_view.h"
#include "backend/step.h"

namespace nibble::cuda {

// A step on the GPU. Its addresses depend only on its numbers of rows and sequences.
struct UploadedStep {
  StepView view;
  const int32_t* live_rows = nullptr;  // how many do not just pad the step
  const int32_t* first_draft = nullptr;
  const int32_t* tokens = nullptr;
  const int32_t* feeds = nullptr;  // for each row, its token's place in Sampler::sampled(), or kAbsent
  const int32_t* state_rows = nullptr;
  const int32_t* output_rows = nullptr;  // null if every row has an output
  int outputs = 0;
  LoraStep lora;

  // Steps without prompts that agree in this have the same launches.
  Graphs::Shape shape(Pass pass) const {
    return {static_cast<int>(pass),         view.rows,      view.decoding, view.width, view.least_splits, outputs,
            output_rows == nullptr ? 1 : 0, lora.tile_count};
  }
};

// Sends all that kernels must know about a step in one copy.
class StepUploader {
 public:
  StepUploader(Gpu& gpu, const StepLimits& limits, int64_t bytes);

  // With `for_graphs`, a step without prompts is padded to one of a few shapes.
  UploadedStep upload(const Step& step, bool for_graphs);

 private:
  struct Staging {
    PinnedBytes bytes;
    Event sent = make_event();
  };

  Gpu& gpu_;
  StepLimits limits_;
  int64_t capacity_;  // in words
  // They take turns, so that a drafter's short steps can queue up.
  std::array<Staging, 3> stagings_;
  size_t turn_ = 0;
  std::byte* device_;
  std::vector<const StepSequence*> order_;
};

}  // namespace nibble::cuda
