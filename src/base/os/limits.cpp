#include "base/os/limits.h"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "base/numbers.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

// The number that follows `key`, or with no key the first. An unlimited cgroup's "max" gives none.
std::optional<int64_t> read_number(const fs::path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  int64_t value = 0;
  return file >> value ? std::optional(value) : std::nullopt;
}

// The folders of this process's cgroup and of all above it, since each one's limit binds. A container may see only the
// end of that path, as the root, so some of the folders may not exist.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    // Version 2 has one tree, and version 1 has a tree for each controller.
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller));
    for (const fs::path& name : fs::path(path).relative_path()) folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace

std::optional<int> core_quota(const fs::path& root) {
  std::optional<int> least;
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      quota = read_number(folder / "cpu.cfs_quota_us").value_or(0);
      period = read_number(folder / "cpu.cfs_period_us").value_or(0);
    }
    if (quota <= 0 || period <= 0) continue;
    const auto cores = static_cast<int>(ceil_div(quota, period));
    least = std::min(cores, least.value_or(cores));
  }
  return least;
}

// Files in the page cache do not count as taken, as the kernel gives them up. Shared memory does.
int64_t available_memory(std::span<const int> numa_nodes, const fs::path& root) {
  int64_t bytes = read_number(root / "proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    int64_t taken = 0;
    for (const char* key : {"anon", "shmem"}) taken += read_number(folder / "memory.stat", key).value_or(0);
    if (const auto rss = read_number(folder / "memory.stat", "total_rss")) {
      taken = *rss + read_number(folder / "memory.stat", "total_shmem").value_or(0);
    }
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (const auto limit = read_number(folder / name)) bytes = std::min(bytes, *limit - taken);
    }
  }
  int64_t on_nodes = 0;
  for (const int node : numa_nodes) {
    const fs::path file = root / "sys/devices/system/node" / ("node" + std::to_string(node)) / "meminfo";
    for (const char* key : {"MemFree:", "Active(file):", "Inactive(file):"}) {
      on_nodes += read_number(file, key).value_or(0) * 1024;
    }
  }
  return std::max<int64_t>(0, on_nodes == 0 ? bytes : std::min(bytes, on_nodes));
}

std::optional<int64_t> address_space_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur > rlim_t{INT64_MAX}) return std::nullopt;
  return static_cast<int64_t>(limit.rlim_cur);
}

int64_t address_space_used() { return read_number("/proc/self/status", "VmSize:").value_or(0) * 1024; }

int64_t peak_resident_memory() { return read_number("/proc/self/status", "VmHWM:").value_or(0) * 1024; }

}  // namespace nibble
