#include "backend/vulkan/device/gpu.h"

#include <utility>

#include "backend/vulkan/costs.h"
#include "backend/vulkan/device/commands.h"
#include "base/error.h"

namespace nibble::vulkan {
namespace {

constexpr const char* kOpening = "opening it";
constexpr int64_t kBlockBytes = 4 << 20;

DeviceTraits usable_device(int number) {
  const std::vector<DeviceTraits> devices = find_devices();
  if (number >= std::ssize(devices)) {
    fail("there is no Vulkan device {}: this machine has {}, which `nibble --version` lists", number, devices.size());
  }
  if (!devices[number].lack.empty()) fail("Vulkan device {} is {}", number, devices[number].describe());
  return devices[number];
}

}  // namespace

Gpu::Gpu(int number) : traits_(usable_device(number)) {
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                     .queueFamilyIndex = traits_.queue_family};
  check(vkCreateCommandPool(device_.handle(), &pool, nullptr, &command_pool_), kOpening);
  const VkSemaphoreTypeCreateInfo type{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                       .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo semaphore{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, .pNext = &type};
  check(vkCreateSemaphore(device_.handle(), &semaphore, nullptr, &timeline_), kOpening);
}

Gpu::~Gpu() {
  drain();
  vkDestroySemaphore(device_.handle(), timeline_, nullptr);
  vkDestroyCommandPool(device_.handle(), command_pool_, nullptr);
}

Place Gpu::allocate(int64_t bytes, std::string_view what, Memory memory) {
  bytes = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  const int64_t block_bytes = std::min(kBlockBytes, traits_.max_allocation);
  if (memory == Memory::host || bytes > block_bytes / 4) {
    return *kept_.emplace_back(heaps_.allocate(bytes, memory, what));
  }
  if (bytes > block_left_) {
    block_ = *kept_.emplace_back(heaps_.allocate(block_bytes, memory, what));
    block_left_ = block_bytes;
  }
  block_left_ -= bytes;
  return std::exchange(block_, block_ + bytes);
}

Address Gpu::upload_bytes(std::span<const std::byte> bytes) {
  if (bytes.empty()) return 0;
  uploads_.push_back({allocate(std::ssize(bytes), "a vector"), {bytes.begin(), bytes.end()}});
  return uploads_.back().to.address;
}

void Gpu::send_uploads() {
  for (std::span<const Upload> left = uploads_; !left.empty();) {
    size_t count = 0;
    int64_t bytes = 0;
    do {
      bytes += std::ssize(left[count++].bytes);
    } while (count < left.size() &&
             bytes + std::ssize(left[count].bytes) <= std::min(kBlockBytes, traits_.max_allocation));
    const Allocation staging = heaps_.allocate(bytes, Memory::host, "sending vectors");
    Commands commands(*this);
    Place from = *staging;
    for (const Upload& upload : left.first(count)) {
      std::ranges::copy(upload.bytes, from.host);
      commands.copy(upload.to, from, std::ssize(upload.bytes), Order::beside);
      from = from + std::ssize(upload.bytes);
    }
    wait(commands.submit());
    left = left.subspan(count);
  }
  uploads_.clear();
}

VkCommandBuffer Gpu::begin_commands(bool replayed) {
  constexpr const char* kDoing = "recording commands";
  VkCommandBuffer commands = VK_NULL_HANDLE;
  Ticket finished = 0;
  check(vkGetSemaphoreCounterValue(device_.handle(), timeline_, &finished), "running shaders");
  if (!retired_.empty() && retired_.front().first <= finished) {
    commands = retired_.front().second;
    retired_.pop_front();
  } else {
    const VkCommandBufferAllocateInfo info{
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = command_pool_, .commandBufferCount = 1};
    check(vkAllocateCommandBuffers(device_.handle(), &info, &commands), kDoing);
  }
  // A step may be queued again while it runs.
  const VkCommandBufferBeginInfo info{
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
      .flags = static_cast<VkCommandBufferUsageFlags>(replayed ? VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
                                                               : VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)};
  check(vkBeginCommandBuffer(commands, &info), kDoing);
  return commands;
}

Ticket Gpu::submit() {
  if (queued_.empty()) return submitted_;
  const std::vector<VkCommandBuffer> commands = std::exchange(queued_, {});
  const Ticket ticket = submitted_ + 1;
  const VkTimelineSemaphoreSubmitInfo values{.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                             .signalSemaphoreValueCount = 1,
                                             .pSignalSemaphoreValues = &ticket};
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .pNext = &values,
                          .commandBufferCount = static_cast<uint32_t>(commands.size()),
                          .pCommandBuffers = commands.data(),
                          .signalSemaphoreCount = 1,
                          .pSignalSemaphores = &timeline_};
  device_.submit(info);
  return submitted_ = ticket;
}

VkResult Gpu::await(Ticket ticket) const {
  const VkSemaphoreWaitInfo info{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                 .semaphoreCount = 1,
                                 .pSemaphores = &timeline_,
                                 .pValues = &ticket};
  return vkWaitSemaphores(device_.handle(), &info, UINT64_MAX);
}

}  // namespace nibble::vulkan
