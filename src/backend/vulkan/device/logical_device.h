#pragma once

#include <array>
#include <future>
#include <map>
#include <mutex>

#include "backend/vulkan/device/device_traits.h"
#include "backend/vulkan/shaders/shaders.h"

namespace nibble::vulkan {

// The least that Vulkan promises.
inline constexpr int kMaxPushBytes = 128;
inline constexpr int kMaxWorkgroups = 65535;

// A shader with its specialization constants.
struct Kernel {
  const Shader* shader = nullptr;
  int threads = 0;
  std::array<int, 9> constants{};  // from constant_id 3 on

  auto operator<=>(const Kernel&) const = default;
};

using Pipeline = std::shared_future<VkPipeline>;

// A device with its one queue and its pipelines. Both are slow to make, so the process keeps them for every backend
// that opens the device: a self-test, other models, other ranks. Any thread may call it.
class LogicalDevice {
 public:
  static LogicalDevice& of(const DeviceTraits& traits);
  explicit LogicalDevice(const DeviceTraits& traits);

  VkDevice handle() const { return handle_; }
  VkPipelineLayout layout() const { return layout_; }
  // Its first use starts a thread that compiles it. Drivers keep the code on disk for the next launch.
  const Pipeline& pipeline(const Kernel& kernel);
  void submit(const VkSubmitInfo& info);

 private:
  VkPipeline compile(const Kernel& kernel) const;

  DeviceTraits traits_;
  VkDevice handle_;
  VkQueue queue_ = VK_NULL_HANDLE;
  VkPipelineLayout layout_ = VK_NULL_HANDLE;
  std::mutex queue_mutex_;
  std::mutex pipelines_mutex_;
  std::map<Kernel, Pipeline> pipelines_;
};

}  // namespace nibble::vulkan
