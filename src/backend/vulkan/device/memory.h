#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "backend/backend.h"
#include "backend/vulkan/device/device_traits.h"
#include "backend/vulkan/shaders/args.h"

namespace nibble::vulkan {

// A place in a buffer, as a copy, a shader and the host each name it.
struct Place {
  VkBuffer buffer = VK_NULL_HANDLE;
  int64_t offset = 0;
  Address address = 0;
  std::byte* host = nullptr;  // only in the host's memory

  Place operator+(int64_t bytes) const {
    return {buffer, offset + bytes, address + bytes, host == nullptr ? nullptr : host + bytes};
  }
};

enum class Memory : uint8_t { device, host };

// A buffer with memory of its own. The device must have finished with it when it ends.
using Allocation = std::shared_ptr<const Place>;

class Heaps {
 public:
  Heaps(VkDevice device, const DeviceTraits& traits);

  // `what` is for an Error.
  Allocation allocate(int64_t bytes, Memory memory, std::string_view what);
  DeviceMemory measure() const;

 private:
  // Higher is better, and a negative one will not do.
  int64_t merit(uint32_t type, Memory memory, int64_t bytes) const;

  VkDevice device_;
  const DeviceTraits& traits_;
  VkPhysicalDeviceMemoryProperties properties_{};
  uint32_t own_heap_ = 0;  // the largest on the device. A smaller one is only a window on it
  std::array<int64_t, VK_MAX_MEMORY_HEAPS> taken_{};
};

}  // namespace nibble::vulkan
