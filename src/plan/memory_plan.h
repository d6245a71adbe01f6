#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/expert_offload.h"
#include "plan/lowering.h"
#include "plan/program/cache_layout.h"

namespace nibble {

// What the user asked for. A 0 leaves the choice to the plan.
struct MemoryOptions {
  int64_t context = 0;
  bool allow_long_context = false;  // beyond what the config declares
  int sequences = 0;
  int step_tokens = 0;
  int scored_tokens = 64;  // a scored prompt advances by this many a step, at least
  int64_t cache_bytes = 0;
  int64_t cpu_cache_bytes = 0;                        // in place of the usual size of a CPU's cache
  int64_t host_cache_bytes = 0;                       // of the prefix cache in host memory, for all the ranks together
  std::optional<int> image_tokens;                    // as an earlier plan chose them; 0 leaves the tower out
  int64_t host_expert_bytes = 0;                      // of each rank's experts, to leave in host memory
  ExpertCacheOptions expert_cache{.bytes = kAbsent};  // by default, most of what the GPU has to spare
};

// What each rank may take of its device.
struct MemoryBudget {
  int64_t bytes = 0;
  int64_t runtime_bytes = 0;  // the part of it that the driver takes
  bool gpu = false;           // a GPU's cache fills its budget, while a CPU's leaves room for others
  int64_t host_bytes = 0;     // its share of its machine's memory
};

// A pipeline stage, and where each of its ranks runs.
struct StageDevice {
  const DeviceCosts* costs = nullptr;
  MemoryBudget budget;
  Stage stage;
};

struct StagePlan {
  Stage stage;
  MemoryBudget budget;
  CacheLayout layout;
};

struct RankMemory {
  int64_t weights = 0;
  int64_t workspace = 0;
  int64_t cache = 0;
  int64_t expert_cache = 0;
  // These are not on the device.
  int64_t host_cache = 0;
  HostExpertSizes host_experts;

  int64_t total() const { return weights + workspace + cache + expert_cache; }
};

// A vision tower's part of rank 0's memory, and what its images ask of the scheduler.
struct TowerMemory {
  int max_tokens = 0;  // of an image or a tile; 0 without a tower
  StepLimits limits;
  int64_t weights = 0;
  int64_t workspace = 0;
  bool sees_whole_images = false;
  bool by_axis = false;
  int filler_token = 0;

  // Of the model's steps. They are kept for an image that must not be cut.
  int spare_rows() const { return sees_whole_images ? max_tokens : 0; }
};

struct MemoryPlan {
  MemoryBudget budget;  // of the last stage
  StepLimits limits;
  int64_t longest_context = 0;  // that would fit; 0 if none would
  bool whole_prompts = false;   // each lies in one step, and none shares a page
  CacheLayout layout;
  int pages = 0;                  // the same on every rank
  std::vector<RankMemory> ranks;  // stage by stage
  std::vector<StagePlan> stages;  // there is one without a pipeline
  int host_pages = 0;
  int adapter_slots = 0;
  int64_t adapter_bytes = 0;  // among the weights of the rank that has the most of them
  TowerMemory tower;

  bool pipelined() const { return stages.size() > 1; }
  // Whether a GPU leaves some layers to the CPU.
  bool offloads() const { return pipelined() && budget.gpu && !stages.front().budget.gpu; }

  // How many sequences that fill the context can run at once.
  int64_t max_concurrency() const;
};

// For a plan without problems. What does not fit is a problem that says what would.
MemoryPlan plan_memory(const LoadPlan& plan, const DeviceCosts& costs, const MemoryBudget& budget,
                       const MemoryOptions& options, Findings& findings);

MemoryPlan plan_memory(const LoadPlan& plan, std::span<const StageDevice> stages, const MemoryOptions& options,
                       Findings& findings);

// A context that is enough for most uses, where memory is short.
inline constexpr int kModestContext = 16384;

// Empty if the model takes images.
std::string why_no_images(const LoadPlan& plan, const MemoryPlan& memory);

// What the fullest rank needs to be of use: a cache for one sequence, of a modest length unless the user chose one.
int64_t least_memory(const LoadPlan& plan, const DeviceCosts& costs, const MemoryPlan& alone, MemoryOptions options);

}  // namespace nibble
