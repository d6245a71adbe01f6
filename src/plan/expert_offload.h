#pragma once

#include <string>

#include "plan/program/device_costs.h"

// Which of a GPU's experts stay in host memory.
namespace nibble {

// What the CPU is taken to read, where the speed of offloading is estimated.
inline constexpr double kUsualHostBandwidth = 50e9;

struct HostExpertSizes {
  int layers = 0;
  int64_t bytes = 0;
  double token_bytes = 0;  // of those that one token chooses
};

// Marks the experts of the model's first layers, until so many bytes are marked or none is left. Those with transforms
// stay on the GPU.
HostExpertSizes move_experts_to_host(Program& program, const DeviceCosts& costs, int64_t bytes);

std::string describe_host_experts(const HostExpertSizes& experts, int64_t cache_bytes);

}  // namespace nibble
