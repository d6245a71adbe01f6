#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace nibble {

// Empty if the variable is not set.
std::string_view environment(const char* variable);

// The cores' worth of time that this process's container may use, rounded up, if that is limited.
std::optional<int> core_quota();

// Memory that this process could still take, within its container's limit.
int64_t available_memory();

int64_t peak_resident_memory();

}  // namespace nibble
