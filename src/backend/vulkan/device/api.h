#pragma once

#include <vulkan/vulkan_core.h>

#include <string_view>

// Vulkan's loader, opened at run time so that a machine without it gets our message.
namespace nibble::vulkan {

// clang-format off
#define NIBBLE_VULKAN_FUNCTIONS(EACH) \
  EACH(vkAllocateCommandBuffers) EACH(vkAllocateMemory) EACH(vkBeginCommandBuffer) EACH(vkBindBufferMemory) \
  EACH(vkCmdBindPipeline) EACH(vkCmdCopyBuffer) EACH(vkCmdDispatch) EACH(vkCmdFillBuffer) EACH(vkCmdPipelineBarrier) \
  EACH(vkCmdPushConstants) EACH(vkCreateBuffer) EACH(vkCreateCommandPool) EACH(vkCreateComputePipelines) \
  EACH(vkCreateDevice) EACH(vkCreatePipelineLayout) EACH(vkCreateSemaphore) EACH(vkCreateShaderModule) \
  EACH(vkDestroyBuffer) EACH(vkDestroyCommandPool) \
  EACH(vkDestroySemaphore) EACH(vkDestroyShaderModule) \
  EACH(vkEndCommandBuffer) EACH(vkEnumerateDeviceExtensionProperties) EACH(vkEnumeratePhysicalDevices) \
  EACH(vkFreeMemory) EACH(vkGetBufferDeviceAddress) EACH(vkGetBufferMemoryRequirements) EACH(vkGetDeviceQueue) \
  EACH(vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR) EACH(vkGetPhysicalDeviceFeatures2) \
  EACH(vkGetPhysicalDeviceMemoryProperties2) EACH(vkGetPhysicalDeviceProperties) EACH(vkGetPhysicalDeviceProperties2) \
  EACH(vkGetPhysicalDeviceQueueFamilyProperties) EACH(vkGetSemaphoreCounterValue) EACH(vkMapMemory) \
  EACH(vkQueueSubmit) EACH(vkWaitSemaphores)
// clang-format on

// instance() sets them. They serve every device.
#define NIBBLE_DECLARE(name) extern PFN_##name name;
NIBBLE_VULKAN_FUNCTIONS(NIBBLE_DECLARE)  // NOLINT(readability-identifier-naming): Vulkan's names
#undef NIBBLE_DECLARE

// The process has one, which it keeps. Throws an Error if the loader or a driver is missing.
VkInstance instance();

// Throws an Error that says what the result means, and what to do.
void check(VkResult result, std::string_view doing);

// Puts a struct at the front of another's chain.
template <class Head, class Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(static_cast<const void*>(head.pNext));
  head.pNext = &link;
}

}  // namespace nibble::vulkan
