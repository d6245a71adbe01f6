#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/vulkan/device/api.h"

namespace nibble::vulkan {

// Of the cooperative matrices that a device multiplies: [m, k] by [k, n].
struct MatrixShape {
  int m = 0;
  int n = 0;
  int k = 0;
};

// What nibble uses of a device: what it reports, less anything that NIBBLE_VULKAN takes away.
struct DeviceTraits {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  std::string name;
  std::string driver;
  std::array<uint8_t, VK_UUID_SIZE> uuid{};
  bool repeats = false;  // an earlier device is the same GPU, through another driver
  std::string lack;      // why it cannot be used, or empty
  VkPhysicalDeviceType type = VK_PHYSICAL_DEVICE_TYPE_OTHER;
  uint32_t queue_family = 0;
  int subgroup = 0;
  bool sets_subgroup = false;  // pipelines can ask for that size
  int max_threads = 0;         // in a workgroup
  int shared_bytes = 0;
  int64_t max_allocation = 0;
  int units = 0;  // multiprocessors or compute units, or a guess at them
  bool reports_budget = false;
  std::vector<uint32_t> subnormal_widths;  // of the floats whose subnormals a shader can ask to keep, for halves' sake
  bool dot_products = false;               // of packed bytes, in one instruction
  std::optional<MatrixShape> matrices;

  bool software() const { return type == VK_PHYSICAL_DEVICE_TYPE_CPU; }
  bool unified() const { return software() || type == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU; }
  // An integrated GPU has the CPU's bandwidth, so it needs matrix units to be worth the while.
  bool beats_cpu() const { return !software() && !repeats && (!unified() || matrices); }
  std::string describe() const;
};

// Discrete GPUs first, then integrated ones, software, and those that repeat. Throws an Error if there is no device.
std::vector<DeviceTraits> find_devices();

}  // namespace nibble::vulkan
