#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/devices.h"
#include "base/os/topology.h"
#include "plan/memory_plan.h"

namespace nibble {

inline constexpr int kMaxRanks = 4096;

// Where and how the ranks run.
struct Placement {
  DeviceKind device = DeviceKind::cpu;
  std::vector<int> gpus;  // for each rank of this machine; empty counts up from 0
  Precision precision = Precision::fast;
  int threads = 0;  // for all the ranks of this process; 0 is one for each core
  bool graphs = true;
  double memory_utilization = 0.92;
  int64_t device_memory = 0;             // if not 0, plan as if each device had this much
  int64_t memory_limit = 0;              // if not 0, the most that the ranks on one device may take together
  std::vector<int64_t> unequal_memory;   // in place of device_memory, for each stage
  std::optional<int64_t> offload_bytes;  // of each GPU's weights, to leave to the CPU. By default, what does not fit
  std::optional<int> host_layers;        // once that is settled: those of a stage on the CPU, before the others
  int64_t host_expert_bytes = 0;         // or these, of each rank's experts
  int replicas = 1;
  int replica = 0;  // which of those this is for, once they have been dealt their devices

  int all_threads() const { return threads != 0 ? threads : usable_cores(); }
  int gpu_of(int local_rank) const { return gpus.empty() ? local_rank : gpus[local_rank]; }
  int host_stages() const { return host_layers ? 1 : 0; }
  // For the ranks of that stage.
  Placement of_stage(int stage) const;
};

// The ranks that run one replica. Rank 0 chooses the tokens, so it is in the last stage.
struct RankGrid {
  int stages = 1;
  int stage_ranks = 1;

  int size() const { return stages * stage_ranks; }
  int stage_of(int rank) const { return stages - 1 - rank / stage_ranks; }
  int rank_at(int stage, int index) const { return (stages - 1 - stage) * stage_ranks + index; }
  // "rank 1", "stage 0", or "stage 0, rank 1"
  std::string name_of(int rank) const;
};

inline RankGrid grid_of(const LoadPlan& plan, const Placement& placement) {
  return {plan.options.stages + placement.host_stages(), plan.options.ranks};
}

// What each rank of a stage has.
struct StageBudget {
  DeviceKind device = DeviceKind::cpu;
  MemoryBudget budget;
};

// What this thread could still take of the host's memory.
int64_t host_memory();

// What a rank may take of a device with this memory, on a machine with `local_ranks` ranks and so much `host` memory.
MemoryBudget memory_budget(const Placement& placement, const DeviceMemory& memory, int64_t host, int local_rank,
                           int local_ranks);

// Cuts the model into these stages, and sizes their memory.
MemoryPlan plan_placed(const LoadPlan& plan, const Placement& placement, std::span<const StageBudget> stages,
                       MemoryOptions options, Findings& findings);

// Settles what is left to the CPU, in one process whose GPUs have these budgets: experts if that will do, or else
// layers.
Placement choose_offload(const LoadPlan& plan, Placement placement, std::vector<StageBudget> stages,
                         const MemoryOptions& options);

}  // namespace nibble
