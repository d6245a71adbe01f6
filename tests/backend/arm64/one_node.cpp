#include "base/os/topology.h"

// In place of topology.cpp, which needs hwloc. The emulated machine has one NUMA node.
void nibble::interleave_over_numa_nodes(void* /*pages*/, size_t /*bytes*/) {}
