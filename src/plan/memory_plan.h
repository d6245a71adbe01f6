#pragma once

#include <cstdint>
#include <vector>

#include "plan/work_shape.h"

namespace nibble {

// What the user asked for. A 0 leaves the choice to the plan.
struct MemoryOptions {
  int64_t context = 0;
  bool allow_long_context = false;  // beyond what the config declares
  int sequences = 0;
  int step_tokens = 0;
  int64_t cache_bytes = 0;
  int64_t cpu_cache_bytes = 0;  // in place of the usual size of a CPU's cache
};

// What each rank may take of its device.
struct MemoryBudget {
  int64_t bytes = 0;
  int64_t runtime_bytes = 0;  // the part of it that the driver takes
  bool gpu = false;           // a GPU's cache fills its budget, while a CPU's leaves room for others
};

// Layers with the same mask keep the same positions, and so share page tables.
struct CacheGroup {
  Mask mask;
  int pages = 0;
};

struct RankMemory {
  int64_t weights = 0;
  int64_t workspace = 0;
  int64_t cache = 0;

  int64_t total() const { return weights + workspace + cache; }
};

struct MemoryPlan {
  MemoryBudget budget;
  StepLimits limits;
  int64_t longest_context = 0;  // that would fit; 0 if none would
  std::vector<CacheGroup> groups;
  std::vector<int> group_of_layer;
  std::vector<RankMemory> ranks;
};

// For a plan without problems. What does not fit is a problem that says what would.
MemoryPlan plan_memory(const LoadPlan& plan, const DeviceCosts& costs, const MemoryBudget& budget,
                       const MemoryOptions& options, Findings& findings);

CacheShape cache_shape(const LoadPlan& plan, const MemoryPlan& memory, int rank, int layer);

// The most pages that one sequence holds when it has `length` tokens and advances by at most `step_tokens`.
int64_t pages_held(const Mask& mask, int64_t length, int64_t step_tokens);

}  // namespace nibble
