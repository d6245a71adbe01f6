#include "backend/vulkan/device/memory.h"

#include <algorithm>

#include "backend/vulkan/costs.h"
#include "base/error.h"

namespace nibble::vulkan {
namespace {

struct OwnedBuffer : Place {
  VkDevice device = VK_NULL_HANDLE;
  VkDeviceMemory memory = VK_NULL_HANDLE;
  int64_t bytes = 0;
  int64_t* taken = nullptr;

  OwnedBuffer() = default;
  OwnedBuffer(const OwnedBuffer&) = delete;
  OwnedBuffer& operator=(const OwnedBuffer&) = delete;

  ~OwnedBuffer() {
    vkDestroyBuffer(device, buffer, nullptr);
    vkFreeMemory(device, memory, nullptr);
    if (taken != nullptr) *taken -= bytes;
  }
};

}  // namespace

Heaps::Heaps(VkDevice device, const DeviceTraits& traits) : device_(device), traits_(traits) {
  VkPhysicalDeviceMemoryProperties2 properties{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  vkGetPhysicalDeviceMemoryProperties2(traits.handle, &properties);
  properties_ = properties.memoryProperties;
  const std::span heaps(properties_.memoryHeaps, properties_.memoryHeapCount);
  own_heap_ = std::ranges::max_element(heaps, {},
                                       [](const VkMemoryHeap& heap) {
                                         return (heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) != 0 ? heap.size : 0;
                                       }) -
              heaps.begin();
}

int64_t Heaps::merit(uint32_t type, Memory memory, int64_t bytes) const {
  const auto [flags, heap] = properties_.memoryTypes[type];
  const auto has = [flags = flags](VkMemoryPropertyFlags wanted) { return (flags & wanted) == wanted; };
  constexpr VkMemoryPropertyFlags kMapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  constexpr VkMemoryPropertyFlags kPlain =
      kMapped | VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  // Some drivers would rather move memory out to the host, and crawl, than refuse it.
  if ((flags & ~kPlain) != 0 || taken_[heap] + bytes > static_cast<int64_t>(properties_.memoryHeaps[heap].size)) {
    return -1;
  }
  const bool local = has(VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
  if (memory == Memory::host) {
    return !has(kMapped) ? -1 : (has(VK_MEMORY_PROPERTY_HOST_CACHED_BIT) ? 2 : 0) + (local ? 0 : 1);
  }
  if (!traits_.unified() && heap != own_heap_) return -1;
  return (local ? 2 : 0) + (has(VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT) ? 0 : 1);
}

Allocation Heaps::allocate(int64_t bytes, Memory memory, std::string_view what) {
  if (bytes > traits_.max_allocation) {
    fail(
        "{} would take {}, but this GPU allocates at most {} at once. Lower --max-num-batched-tokens or --max-num-seqs",
        what, format_bytes(bytes), format_bytes(traits_.max_allocation));
  }
  const std::string doing = fmt::format("allocating {} for {}", format_bytes(bytes), what);
  const auto owned = std::make_shared<OwnedBuffer>();
  owned->device = device_;
  const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                .size = static_cast<VkDeviceSize>(std::max<int64_t>(bytes, kAlignment)),
                                .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT |
                                         VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                         VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  check(vkCreateBuffer(device_, &info, nullptr, &owned->buffer), doing);
  VkMemoryRequirements needs;
  vkGetBufferMemoryRequirements(device_, owned->buffer, &needs);
  owned->bytes = static_cast<int64_t>(needs.size);

  // The best type first, and then any other that will do.
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (uint32_t left = needs.memoryTypeBits; result == VK_ERROR_OUT_OF_DEVICE_MEMORY;) {
    uint32_t type = 0;
    int64_t best = -1;
    for (uint32_t other = 0; other < properties_.memoryTypeCount; ++other) {
      if ((left >> other & 1) == 0 || merit(other, memory, owned->bytes) <= best) continue;
      best = merit(type = other, memory, owned->bytes);
    }
    if (best < 0) break;
    left &= ~(1U << type);
    const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                          .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    const VkMemoryAllocateInfo request{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, type};
    VkDeviceMemory granted = VK_NULL_HANDLE;
    if (result = vkAllocateMemory(device_, &request, nullptr, &granted); result != VK_SUCCESS) continue;
    owned->memory = granted;
    owned->taken = &(taken_[properties_.memoryTypes[type].heapIndex] += owned->bytes);
  }
  check(result, doing);

  check(vkBindBufferMemory(device_, owned->buffer, owned->memory, 0), doing);
  const VkBufferDeviceAddressInfo address{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                          .buffer = owned->buffer};
  owned->address = vkGetBufferDeviceAddress(device_, &address);
  if (owned->address % kPieceBytes != 0) fail("the GPU's driver gave an address that is not aligned while {}", doing);
  void* mapped = nullptr;
  if (memory == Memory::host) check(vkMapMemory(device_, owned->memory, 0, VK_WHOLE_SIZE, 0, &mapped), doing);
  owned->host = static_cast<std::byte*>(mapped);
  return owned;
}

DeviceMemory Heaps::measure() const {
  VkPhysicalDeviceMemoryProperties2 now{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{.sType =
                                                       VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  if (traits_.reports_budget) chain(now, budget);
  vkGetPhysicalDeviceMemoryProperties2(traits_.handle, &now);
  DeviceMemory memory{.unified = traits_.unified()};
  for (uint32_t heap = 0; heap < properties_.memoryHeapCount; ++heap) {
    if (!memory.unified && heap != own_heap_) continue;
    const auto size = static_cast<int64_t>(properties_.memoryHeaps[heap].size);
    const auto left = static_cast<int64_t>(budget.heapBudget[heap] - budget.heapUsage[heap]);
    memory.total += size;
    memory.free += std::clamp<int64_t>(traits_.reports_budget ? left : size, 0, size - taken_[heap]);
  }
  return memory;
}

}  // namespace nibble::vulkan
