#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>

// What the kernel lets this process have. `root` is where /proc and /sys are.
namespace nibble {

// The cores' worth of time that its cgroups allow, rounded up, if that is limited.
std::optional<int> core_quota(const std::filesystem::path& root = "/");

// Memory that it could still take: within the machine, each of its cgroups and, if any are listed, these NUMA nodes.
int64_t available_memory(std::span<const int> numa_nodes = {}, const std::filesystem::path& root = "/");

// As `ulimit -v` sets it.
std::optional<int64_t> address_space_limit();
int64_t address_space_used();

int64_t peak_resident_memory();

}  // namespace nibble
