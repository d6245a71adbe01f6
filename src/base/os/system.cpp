#include "base/os/system.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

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

}  // namespace

std::string_view environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

std::optional<int> core_quota() {
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    return static_cast<int>(ceil_div(quota, period));
  }
  return std::nullopt;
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
