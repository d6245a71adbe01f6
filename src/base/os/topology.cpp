#include "base/os/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "base/os/limits.h"

namespace nibble {
namespace {

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap empty_bitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

// All that is left out would cost files to read, or a visit, for each core. The affinity mask already obeys cpusets.
Topology load_topology() {
  hwloc_topology_t created = nullptr;
  Topology topology(hwloc_topology_init(&created) == 0 ? created : nullptr, hwloc_topology_destroy);
  if (!topology) return topology;
  hwloc_topology_set_cache_types_filter(created, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_flags(created, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING |
                                        HWLOC_TOPOLOGY_FLAG_NO_DISTANCES | HWLOC_TOPOLOGY_FLAG_NO_MEMATTRS |
                                        HWLOC_TOPOLOGY_FLAG_NO_CPUKINDS);
  if (hwloc_topology_load(created) != 0) topology.reset();
  return topology;
}

// Null in a sandbox that hides it.
hwloc_topology_t topology() {
  static const Topology kTopology = load_topology();
  return kTopology.get();
}

// None if they cannot be found.
Bitmap allowed_cores() {
  Bitmap cores = empty_bitmap();
  if (topology() != nullptr) hwloc_get_cpubind(topology(), cores.get(), HWLOC_CPUBIND_THREAD);
  return cores;
}

// The allowed cores of each NUMA node that has any. A node of memory alone, such as HBM, repeats the cores of the
// nodes near it, so each core counts only for the first node that has it.
std::vector<Bitmap> numa_nodes() {
  std::vector<Bitmap> nodes;
  const Bitmap unclaimed = allowed_cores();
  for (unsigned index = 0; hwloc_bitmap_iszero(unclaimed.get()) == 0; ++index) {
    const hwloc_obj* node = hwloc_get_obj_by_type(topology(), HWLOC_OBJ_NUMANODE, index);
    if (node == nullptr) break;
    Bitmap cores = empty_bitmap();
    hwloc_bitmap_and(cores.get(), unclaimed.get(), node->cpuset);
    hwloc_bitmap_andnot(unclaimed.get(), unclaimed.get(), node->cpuset);
    if (hwloc_bitmap_iszero(cores.get()) == 0) nodes.push_back(std::move(cores));
  }
  return nodes;
}

}  // namespace

void prepare_topology() {
  setenv("HWLOC_PLUGINS_PATH", "", /*replace=*/0);
  setenv("HWLOC_HIDE_ERRORS", "2", /*replace=*/0);
}

int usable_cores() {
  int cores = hwloc_bitmap_weight(allowed_cores().get());
  if (cores <= 0) cores = static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, std::min(cores, core_quota().value_or(cores)));
}

std::vector<int> numa_nodes_for_memory() {
  if (topology() == nullptr || hwloc_get_nbobjs_by_type(topology(), HWLOC_OBJ_NUMANODE) < 2) return {};
  const Bitmap allowed(hwloc_bitmap_dup(hwloc_topology_get_allowed_nodeset(topology())), hwloc_bitmap_free);
  const Bitmap bound = empty_bitmap();
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
  if (hwloc_get_membind(topology(), bound.get(), &policy, HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) == 0 &&
      policy == HWLOC_MEMBIND_BIND) {
    hwloc_bitmap_and(allowed.get(), allowed.get(), bound.get());
  }
  std::vector<int> nodes;
  if (hwloc_bitmap_isequal(allowed.get(), hwloc_topology_get_topology_nodeset(topology())) != 0) return nodes;
  for (int node = -1; (node = hwloc_bitmap_next(allowed.get(), node)) != -1;) nodes.push_back(node);
  return nodes;
}

void stay_on_numa_node(int rank) {
  const std::vector<Bitmap> nodes = numa_nodes();
  if (nodes.size() > 1) hwloc_set_cpubind(topology(), nodes[rank % nodes.size()].get(), HWLOC_CPUBIND_THREAD);
}

void interleave_over_numa_nodes(void* pages, size_t bytes) {
  if (numa_nodes().size() < 2) return;
  hwloc_membind_policy_t policy = HWLOC_MEMBIND_DEFAULT;
  const int failure =
      hwloc_get_membind(topology(), empty_bitmap().get(), &policy, HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET);
  if (failure != 0 || policy != HWLOC_MEMBIND_FIRSTTOUCH) return;
  hwloc_set_area_membind(topology(), pages, bytes, allowed_cores().get(), HWLOC_MEMBIND_INTERLEAVE, 0);
}

}  // namespace nibble
