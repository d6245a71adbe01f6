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

// Only one layer, or with kAbsent the embedding. Its input and output are in kResidualBuffer. The layers must share
// nothing else.
Program lower_layer(const LoadPlan& plan, const LoweringOptions& options, int layer);
inline constexpr BufferRef kResidualBuffer = 0;

}  // namespace nibble
