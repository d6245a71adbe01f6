#pragma once

#include <cstddef>
#include <vector>

// The machine's cores and NUMA nodes, from hwloc.
namespace nibble {

// Keeps hwloc from opening its plug-ins, which bring in the libraries of displays and GPUs, and from printing its
// complaints about firmware. It reads both settings only from the environment, so call this before any thread starts.
void prepare_topology();

// The cores that this thread may use, within its affinity mask and its container's quota.
int usable_cores();

// Those that a cpuset or `numactl --membind` confines this thread's memory to; none if it may use all.
std::vector<int> numa_nodes_for_memory();

// Keeps this thread, and those that it starts, on one NUMA node; ranks are dealt out over the nodes in turn.
void stay_on_numa_node(int rank);

// Deals these untouched pages out over the nodes of this thread's cores, unless numactl has set a policy.
void interleave_over_numa_nodes(void* pages, size_t bytes);

}  // namespace nibble
