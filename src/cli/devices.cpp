#include "cli/devices.h"

#include <algorithm>

#include "base/os/topology.h"
#include "parallel/mpi_launch.h"
#include "plan/memory_shares.h"

namespace nibble {
namespace {

// A model as it would be alone on one of its devices.
struct Claim {
  size_t model = 0;
  MemoryRange range;  // for all its ranks there
};

// Each with the ranks that it runs.
std::map<std::string, std::vector<int>> devices_of(const ModelOptions& options) {
  std::map<std::string, std::vector<int>> devices;
  for (int rank = 0; rank < options.plan.ranks; ++rank) {
    const bool gpu = options.placement.device != DeviceKind::cpu;
    std::vector<int>& ranks = devices[gpu ? fmt::format("GPU {}", options.placement.gpu_of(rank)) : kHostDevice];
    ranks.push_back(rank);
    // One rank's kernel could wait for another's, which the driver holds back while a model frees its memory.
    if (gpu && ranks.size() > 1) fail_usage("ranks that share a GPU cannot be served beside other models");
  }
  return devices;
}

int64_t fullest_rank(const MemoryPlan& memory) {
  return std::ranges::max(memory.ranks, {}, &RankMemory::total).total();
}

// What the flags outside `models` allow all of them together, though one may ask for a larger part of a GPU.
int64_t capacity_of(const FoundDevice& device, Placement placement, const Placement& shared) {
  placement.gpus.clear();
  placement.memory_utilization = std::max(placement.memory_utilization, shared.memory_utilization);
  placement.memory_limit = shared.memory_limit;
  return memory_budget(placement, device.memory, host_memory(), 0, 1).bytes;
}

MemoryPlan plan_or_throw(const FoundDevice& device, const LoadPlan& plan, const ModelOptions& options) {
  Findings findings;
  MemoryPlan memory = plan_memory_on(device, plan, options, findings);
  if (!findings.ok()) fail("{}: {}", printable(options.location.model), findings.problems.items().front().text());
  return memory;
}

MemoryOptions memory_options(const LoadPlan& plan, const ModelOptions& options) {
  MemoryOptions memory = options.memory;
  if (options.inherits_context && plan.spec->decoder.pooler) {
    memory.context = std::min(memory.context, plan.spec->default_context);
  }
  return memory;
}

// Each by its first rank. Under mpirun, this process's device stands for all.
std::vector<StageBudget> stage_budgets(const LoadPlan& plan, const Placement& placement) {
  const int ranks = plan.options.ranks;
  std::vector<StageBudget> stages;
  for (int stage = 0; stage < grid_of(plan, placement).stages; ++stage) {
    const Placement own = placement.of_stage(stage);
    const int place = stage - placement.host_stages();
    const int first = place < 0 || find_mpi_launch() ? 0 : place * ranks;
    const DeviceMemory memory = own.device == DeviceKind::cpu ? DeviceMemory() : find_device(own, first).memory;
    stages.push_back({own.device, memory_budget(own, memory, host_memory(), first,
                                                place < 0 ? ranks : ranks * plan.options.stages)});
  }
  return stages;
}

}  // namespace

FoundDevice find_device(const Placement& placement, int rank) {
  if (placement.device_memory != 0) {
    return {placement.device == DeviceKind::cpu ? "a CPU"
                                                : fmt::format("a GPU with {}", format_bytes(placement.device_memory))};
  }
  ThreadPool pool(1);
  const std::unique_ptr<Backend> backend =
      open_backend(placement.device, {.precision = placement.precision, .pool = &pool, .gpu = placement.gpu_of(rank)});
  // A CPU's name would count this pool's threads.
  return {placement.device == DeviceKind::cpu ? "CPU" : backend->name(), backend->memory()};
}

MemoryPlan plan_memory_on(const FoundDevice& device, const LoadPlan& plan, const ModelOptions& options,
                          Findings& findings) {
  const Placement& placement = options.placement;
  return plan_memory(plan, *device_costs(placement.device, placement.precision),
                     memory_budget(placement, device.memory, host_memory(), 0, options.plan.ranks),
                     memory_options(plan, options), findings);
}

std::vector<Placement> place_replicas(const LoadPlan& plan, const Placement& placement) {
  std::vector<Placement> replicas(placement.replicas, placement);
  if (placement.replicas == 1) return replicas;
  const int ranks = plan.options.ranks * plan.options.stages;
  for (int index = 0; Placement & own : replicas) {
    own.replica = index++;
    own.threads = std::max(1, placement.all_threads() / placement.replicas);
    if (placement.device == DeviceKind::cpu) {
      own.memory_limit /= placement.replicas;
      own.device_memory /= placement.replicas;
      continue;
    }
    own.gpus.resize(ranks);
    for (int rank = 0; rank < ranks; ++rank) own.gpus[rank] = placement.gpu_of(own.replica * ranks + rank);
    // A GPU that replicas share is divided now, while none has taken any of it.
    for (int rank = 0; rank < ranks; ++rank) {
      const int64_t own_ranks = std::ranges::count(own.gpus, own.gpus[rank]);
      const int64_t all_ranks = std::ranges::count(placement.gpus, own.gpus[rank]);
      if (all_ranks <= own_ranks) continue;
      const int64_t share = capacity_of(find_device(own, rank), placement, placement) / all_ranks * own_ranks;
      own.memory_limit = own.memory_limit == 0 ? share : std::min(own.memory_limit, share);
    }
  }
  return replicas;
}

Placement settle_offload(const LoadPlan& plan, Placement placement, const MemoryOptions& options) {
  if (placement.device == DeviceKind::cpu || placement.offload_bytes == 0) return placement;
  if (find_mpi_launch() || !plan.options.stage_layers.empty()) {
    if (placement.offload_bytes) fail("--cpu-offload-gb cannot be used with mpirun or VLLM_PP_LAYER_PARTITION");
  } else if (placement.offload_bytes || !find_device(placement).memory.unified) {
    return choose_offload(plan, placement, stage_budgets(plan, placement), options);
  }
  return placement;
}

RankMemory first_ranks(const MemoryPlan& memory) {
  RankMemory sum;
  for (size_t rank = 0; rank < memory.ranks.size(); rank += memory.ranks.size() / memory.stages.size()) {
    const RankMemory& own = memory.ranks[rank];
    sum = {sum.weights + own.weights, sum.workspace + own.workspace, sum.cache + own.cache};
  }
  return sum;
}

MemoryPlan plan_memory_alone(const LoadPlan& plan, const ModelOptions& options, Findings& findings) {
  const MemoryOptions memory = memory_options(plan, options);
  const Placement placement = settle_offload(plan, place_replicas(plan, options.placement).front(), memory);
  return plan_placed(plan, placement, stage_budgets(plan, placement), memory, findings);
}

bool DeviceShares::fit_together() const {
  BytesByDevice room = capacity;
  for (const Share& share : shares) {
    for (const auto& [device, bytes] : share.bytes) room[device] -= bytes;
  }
  return std::ranges::all_of(room, [](const auto& left) { return left.second >= 0; });
}

DeviceShares share_devices(const Options& all, std::span<const LoadPlan* const> plans) {
  DeviceShares result;
  std::map<std::string, FoundDevice> devices;
  std::map<std::string, std::vector<Claim>> claims;
  const auto limit_to = [&](size_t model, int64_t bytes) {
    int64_t& limit = result.shares[model].options.placement.memory_limit;
    limit = limit == 0 ? bytes : std::min(limit, bytes);
  };
  for (size_t model = 0; model < plans.size(); ++model) {
    const ModelOptions& options = result.shares.emplace_back(DeviceShares::Share{all.models[model].model}).options;
    const Placement& placement = options.placement;
    for (const auto& [name, ranks] : devices_of(options)) {
      if (!devices.contains(name)) devices[name] = find_device(placement, ranks.front());
      const int64_t capacity = capacity_of(devices[name], placement, all.model.placement);
      result.capacity[name] = std::max(result.capacity[name], capacity);
      limit_to(model, capacity);
      const MemoryPlan alone = plan_or_throw(devices[name], *plans[model], options);
      const int64_t least =
          least_memory(*plans[model], *device_costs(placement.device, placement.precision), alone, options.memory);
      claims[name].push_back({model, {least * std::ssize(ranks), fullest_rank(alone) * std::ssize(ranks)}});
    }
  }
  for (const auto& [name, claimed] : claims) {
    std::vector<MemoryRange> ranges(claimed.size());
    std::ranges::transform(claimed, ranges.begin(), &Claim::range);
    for (size_t index = 0; const int64_t bytes : share_memory(ranges, result.capacity[name])) {
      limit_to(claimed[index++].model, bytes);
    }
  }
  for (size_t model = 0; DeviceShares::Share & share : result.shares) {
    for (const auto& [name, ranks] : devices_of(share.options)) {
      share.memory = plan_or_throw(devices[name], *plans[model], share.options);
      share.bytes[name] = share.options.placement.memory_limit;
    }
    // Clients are told the context before the model is loaded.
    share.options.memory.context = share.memory.limits.context;
    share.options.memory.image_tokens = share.memory.tower.max_tokens;
    ++model;
  }
  return result;
}

}  // namespace nibble
