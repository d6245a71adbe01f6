#include "base/os/system.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"

namespace nibble {
namespace {

// The number that follows `key` in a file of "key value" lines.
std::optional<int64_t> read_entry(const char* path, std::string_view key) {
  std::ifstream file(path);
  int64_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) return value;
  }
  return std::nullopt;
}

// Unlimited cgroup values read "max", which gives no number.
std::optional<int64_t> read_number(const char* path) {
  int64_t value = 0;
  if (std::ifstream(path) >> value) return value;
  return std::nullopt;
}

// The allowed cores of each NUMA node that has any.
std::vector<cpu_set_t> numa_nodes(const cpu_set_t& allowed) {
  constexpr int kMaxNodes = 64;
  std::vector<cpu_set_t> nodes;
  for (int node = 0; node < kMaxNodes; ++node) {
    std::ifstream list("/sys/devices/system/node/node" + std::to_string(node) + "/cpulist");  // "0-15,32-47"
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int first = 0; list >> first; list.ignore()) {
      int last = first;
      if (list.peek() == '-') list.ignore() >> last;
      for (int core = first; core <= last; ++core) CPU_SET(core, &cores);
    }
    CPU_AND(&cores, &cores, &allowed);
    if (CPU_COUNT(&cores) > 0) nodes.push_back(cores);
  }
  return nodes;
}

}  // namespace

std::string_view environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

void stay_on_numa_node(int rank) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  const std::vector<cpu_set_t> nodes = numa_nodes(allowed);
  if (nodes.size() > 1) sched_setaffinity(0, sizeof(cpu_set_t), &nodes[static_cast<size_t>(rank) % nodes.size()]);
}

int usable_cores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t available_memory() {
  int64_t bytes = read_entry("/proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  if (const auto limit = read_number("/sys/fs/cgroup/memory.max")) {
    bytes = std::min(bytes, *limit - read_entry("/sys/fs/cgroup/memory.stat", "anon").value_or(0));
  }
  return bytes;
}

int64_t peak_resident_memory() { return read_entry("/proc/self/status", "VmHWM:").value_or(0) * 1024; }

}  // namespace nibble
