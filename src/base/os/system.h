#pragma once

#include <cstdint>
#include <string_view>

namespace nibble {

// Empty if the variable is not set.
std::string_view environment(const char* variable);

// The cores that this process may use, within its affinity mask and its container's quota.
int usable_cores();

// Keeps this thread, and those that it starts, on one NUMA node; ranks are dealt out over the nodes in turn.
void stay_on_numa_node(int rank);

// Memory that this process could still take, within its container's limit.
int64_t available_memory();

int64_t peak_resident_memory();

}  // namespace nibble
