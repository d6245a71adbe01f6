#pragma once

#include "plan/load_plan.h"
#include "plan/program/device_costs.h"

namespace nibble {

struct LoweringOptions {
  int rank = 0;
  const DeviceCosts* costs = nullptr;  // without a device, next to nothing is padded
  // These change only constants, and no size.
  int64_t context = 0;
  bool fast = false;
};

// One rank's program for a plan that has no problems, with any drafter's passes.
Program lower(const LoadPlan& plan, const LoweringOptions& options);

// A pipeline stage's part of the model. It may have no layers.
struct Stage {
  Range layers;
  bool first = true;  // it has the embedding
  bool last = true;   // it has the head, and any drafter
};

// The leading columns of a float32 buffer, which go from one stage to the next.
struct Handoff {
  BufferRef buffer = kAbsent;
  int width = 0;
};

struct StageProgram {
  Program program;
  std::vector<Handoff> taken;
  std::vector<Handoff> given;
};

// Its borders must be among allowed_cuts().
StageProgram lower_stage(const LoadPlan& plan, const LoweringOptions& options, const Stage& stage);
inline Stage whole_model(const LoadPlan& plan) { return {{0, std::ssize(plan.spec->decoder.layers)}}; }

// Only one layer, or with kAbsent the embedding. Its input and output are in kResidualBuffer. The layers must share
// nothing else.
Program lower_layer(const LoadPlan& plan, const LoweringOptions& options, int layer);
inline constexpr BufferRef kResidualBuffer = 0;

}  // namespace nibble
