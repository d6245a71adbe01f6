#include "engine/ranks/placement.h"

#include <algorithm>

#include "base/os/limits.h"
#include "base/os/topology.h"

namespace nibble {
namespace {

// The driver's context, with our kernels.
constexpr int64_t kGpuRuntimeBytes = int64_t{640} << 20;
// For what the driver takes after the context exists: graphs, and kernels that load on first use.
constexpr int64_t kGpuLaterBytes = int64_t{256} << 20;
constexpr double kCpuUtilization = 0.95;
constexpr int64_t kHostReserveBytes = int64_t{8} << 30;

}  // namespace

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
  if (placement.device == DeviceKind::cpu) {
    return {.bytes = limited(imagined ? placement.device_memory : part_of(host, kCpuUtilization)) / local_ranks};
  }
  int64_t bytes = part_of(imagined ? placement.device_memory : memory.total, placement.memory_utilization);
  // The driver counts the page cache as taken, and knows of no cgroup. A cache that fills the rest would starve the
  // host.
  const int64_t free = memory.unified ? host - std::min(host / 4, kHostReserveBytes) : memory.free;
  if (!imagined) bytes = std::min(bytes, free + kGpuRuntimeBytes - kGpuLaterBytes);
  const int64_t sharers = placement.gpus.empty() ? 1 : std::ranges::count(placement.gpus, placement.gpu_of(local_rank));
  return {.bytes = limited(bytes) / sharers, .runtime_bytes = kGpuRuntimeBytes / sharers, .gpu = true};
}

}  // namespace nibble
