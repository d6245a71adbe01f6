#include "engine/ranks/placement.h"

#include <algorithm>

#include "base/os/limits.h"
#include "base/os/topology.h"
#include "plan/stages.h"

namespace nibble {
namespace {

// The driver's context, with our kernels.
constexpr int64_t kGpuRuntimeBytes = int64_t{640} << 20;
// For what the driver takes after the context exists: graphs, and kernels that load on first use.
constexpr int64_t kGpuLaterBytes = int64_t{256} << 20;
constexpr double kCpuUtilization = 0.95;
constexpr int64_t kHostReserveBytes = int64_t{8} << 30;

// Stages as the plan takes them, with the costs that they point to.
struct StageDevices {
  StageDevices(std::span<const StageBudget> stages, Precision precision) {
    for (const StageBudget& stage : stages) {
      all.push_back({costs.emplace_back(device_costs(stage.device, precision)).get(), stage.budget});
    }
  }

  std::vector<std::unique_ptr<DeviceCosts>> costs;
  std::vector<StageDevice> all;
};

}  // namespace

Placement Placement::of_stage(int stage) const {
  Placement own = *this;
  if (stage < host_stages()) {
    own.device = DeviceKind::cpu;
    own.gpus.clear();
    own.device_memory = own.memory_limit = 0;
  } else if (!unequal_memory.empty()) {
    own.device_memory = unequal_memory[stage - host_stages()];
  }
  return own;
}

std::string RankGrid::name_of(int rank) const {
  if (stages == 1) return fmt::format("rank {}", rank);
  if (stage_ranks == 1) return fmt::format("stage {}", stage_of(rank));
  return fmt::format("stage {}, rank {}", stage_of(rank), rank % stage_ranks);
}

int64_t host_memory() { return available_memory(numa_nodes_for_memory()); }

MemoryBudget memory_budget(const Placement& placement, const DeviceMemory& memory, int64_t host, int local_rank,
                           int local_ranks) {
  const auto part_of = [](int64_t bytes, double share) {
    return static_cast<int64_t>(static_cast<double>(bytes) * share);
  };
  const auto limited = [&](int64_t bytes) {
    return placement.memory_limit == 0 ? bytes : std::min(bytes, placement.memory_limit);
  };
  const bool imagined = placement.device_memory != 0;
  const int64_t host_share = part_of(host, kCpuUtilization) / placement.replicas;
  if (placement.device == DeviceKind::cpu) {
    return {.bytes = limited(imagined ? placement.device_memory : host_share) / local_ranks,
            .host_bytes = host_share / local_ranks};
  }
  int64_t bytes = part_of(imagined ? placement.device_memory : memory.total, placement.memory_utilization);
  // The driver counts the page cache as taken, and knows of no cgroup. A cache that fills the rest would starve the
  // host.
  const int64_t free = memory.unified ? host - std::min(host / 4, kHostReserveBytes) : memory.free;
  if (!imagined) bytes = std::min(bytes, free + kGpuRuntimeBytes - kGpuLaterBytes);
  const int64_t sharers = placement.gpus.empty() ? 1 : std::ranges::count(placement.gpus, placement.gpu_of(local_rank));
  return {.bytes = limited(bytes) / sharers,
          .runtime_bytes = kGpuRuntimeBytes / sharers,
          .gpu = true,
          .host_bytes = placement.host_layers ? 0 : host_share / local_ranks};
}

MemoryPlan plan_placed(const LoadPlan& plan, const Placement& placement, std::span<const StageBudget> stages,
                       MemoryOptions options, Findings& findings) {
  options.host_expert_bytes = placement.host_expert_bytes;
  // Whoever names a size wants that room on the GPU, so a cache comes on top of it.
  if (placement.offload_bytes && options.host_expert_bytes != 0 && options.expert_cache.bytes == kAbsent) {
    options.expert_cache.bytes = options.host_expert_bytes / 3;
    options.host_expert_bytes += options.expert_cache.bytes;
  }
  return plan_stages(plan, StageDevices(stages, placement.precision).all, placement.host_layers, options, findings);
}

Placement choose_offload(const LoadPlan& plan, Placement placement, std::vector<StageBudget> stages,
                         const MemoryOptions& options) {
  const StageDevices gpus(stages, placement.precision);
  if (!placement.offload_bytes && fits_at_all(plan, gpus.all, options)) return placement;
  stages.insert(stages.begin(), StageBudget());
  const StageDevices with_host(stages, placement.precision);
  const auto make_room = [&](const MemoryOptions& wanted) {
    if (placement.device == DeviceKind::cuda) {
      placement.host_expert_bytes = experts_for_host(plan, gpus.all, placement.offload_bytes, wanted);
      if (placement.host_expert_bytes != 0) return true;
    }
    placement.host_layers = layers_for_host(plan, with_host.all, placement.offload_bytes, wanted);
    return placement.host_layers.has_value();
  };
  if (!make_room(options) && wants_tower(plan, options)) make_room(without_tower(options));
  return placement;
}

}  // namespace nibble
