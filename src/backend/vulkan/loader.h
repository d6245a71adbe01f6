#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/devices.h"

// The program's side of the Vulkan module. It builds and runs without Vulkan.
namespace nibble {

struct VulkanDevice {
  std::string description;  // with the features in use, or the reason why it cannot be used
  bool usable = false;
  bool software = false;
  bool beats_cpu = false;
};

// By their numbers in --device, which put discrete GPUs first and software last. Throws an Error if the module or
// Vulkan's loader is missing, or if there is no device.
std::vector<VulkanDevice> vulkan_devices();

// The numbers of those that `auto` may choose. Empty when anything is missing.
std::vector<int> worthwhile_vulkan_devices();

std::unique_ptr<Backend> open_vulkan_backend(const BackendOptions& options);
std::unique_ptr<DeviceCosts> vulkan_costs(Precision precision);

}  // namespace nibble
