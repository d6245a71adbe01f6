#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "backend/vulkan/device/logical_device.h"
#include "backend/vulkan/device/memory.h"

namespace nibble::vulkan {

// Counts submissions. The GPU has finished one when its timeline semaphore reaches the ticket.
using Ticket = uint64_t;

// One backend's use of a device: its commands, and the memory that lasts as long as it does.
class Gpu {
 public:
  explicit Gpu(int number);
  ~Gpu();
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  const DeviceTraits& traits() const { return traits_; }
  Heaps& heaps() { return heaps_; }
  DeviceMemory measure_memory() const { return heaps_.measure(); }
  LogicalDevice& device() const { return device_; }

  // As near as the device allows.
  int threads(int wanted) const { return std::clamp(wanted, traits_.subgroup, traits_.max_threads); }

  Place allocate(int64_t bytes, std::string_view what, Memory memory = Memory::device);

  // Null for no values. They arrive with the next send_uploads().
  template <class T>
  Address upload(std::span<const T> values) {
    return upload_bytes(std::as_bytes(values));
  }
  void send_uploads();

  VkCommandBuffer begin_commands(bool replayed);
  // It is used again once the GPU has finished all that is queued or submitted.
  void retire(VkCommandBuffer commands) { retired_.emplace_back(submitted_ + (queued_.empty() ? 0 : 1), commands); }
  void enqueue(VkCommandBuffer commands) { queued_.push_back(commands); }
  Ticket submit();
  void wait(Ticket ticket) const { check(await(ticket), "running shaders"); }
  // Never fails, so that memory can be freed after an Error.
  void drain() const { await(submitted_); }

 private:
  struct Upload {
    Place to;
    std::vector<std::byte> bytes;
  };

  Address upload_bytes(std::span<const std::byte> bytes);
  VkResult await(Ticket ticket) const;

  DeviceTraits traits_;
  LogicalDevice& device_ = LogicalDevice::of(traits_);
  Heaps heaps_{device_.handle(), traits_};
  VkCommandPool command_pool_ = VK_NULL_HANDLE;
  VkSemaphore timeline_ = VK_NULL_HANDLE;
  Ticket submitted_ = 0;
  std::vector<VkCommandBuffer> queued_;
  std::deque<std::pair<Ticket, VkCommandBuffer>> retired_;
  std::vector<Allocation> kept_;
  // Small things share blocks, as a driver may allow only 4,096 allocations.
  Place block_;
  int64_t block_left_ = 0;
  std::vector<Upload> uploads_;
};

}  // namespace nibble::vulkan
