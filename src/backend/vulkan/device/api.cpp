#include "backend/vulkan/device/api.h"

#include <dlfcn.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "base/os/environment.h"

namespace nibble::vulkan {

#define NIBBLE_DEFINE(name) PFN_##name name = nullptr;
NIBBLE_VULKAN_FUNCTIONS(NIBBLE_DEFINE)

namespace {

// So that no test can pass with a complaint.
VkBool32 VKAPI_CALL stop_at_complaint(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                                      VkDebugUtilsMessageTypeFlagsEXT /*type*/,
                                      const VkDebugUtilsMessengerCallbackDataEXT* complaint, void* /*user*/) {
  fmt::print(stderr, "Vulkan's validation layer: {}\n", complaint->pMessage);
  std::abort();
}

VkInstance create_instance() {
  void* library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, "vkGetInstanceProcAddr");
  if (entry == nullptr) {
    fail("Vulkan's loader is missing: {}. Install libvulkan1 and the GPU's driver, or use --device cpu",
         printable(dlerror()));
  }
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry);

  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "nibble", .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  const bool validates = environment("NIBBLE_VULKAN_VALIDATE") == "1";
  const char* layer = "VK_LAYER_KHRONOS_validation";
  const std::array extensions = {VK_EXT_DEBUG_UTILS_EXTENSION_NAME, VK_EXT_VALIDATION_FEATURES_EXTENSION_NAME};
  const VkValidationFeatureEnableEXT synchronization = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT;
  VkValidationFeaturesEXT features{.sType = VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT,
                                   .enabledValidationFeatureCount = 1,
                                   .pEnabledValidationFeatures = &synchronization};
  if (validates) {
    info.enabledLayerCount = 1;
    info.ppEnabledLayerNames = &layer;
    info.enabledExtensionCount = extensions.size();
    info.ppEnabledExtensionNames = extensions.data();
    chain(info, features);
  }
  VkInstance created = VK_NULL_HANDLE;
  check(reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"))(&info, nullptr, &created),
        "starting");

#define NIBBLE_FIND(name) name = reinterpret_cast<PFN_##name>(find(created, #name));
  NIBBLE_VULKAN_FUNCTIONS(NIBBLE_FIND)
  if (vkWaitSemaphores == nullptr) fail("Vulkan's loader is older than version 1.2. Update libvulkan1");
  if (!validates) return created;

  const VkDebugUtilsMessengerCreateInfoEXT listener{.sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
                                                    .messageSeverity = VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT |
                                                                       VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
                                                    .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
                                                    .pfnUserCallback = stop_at_complaint};
  const auto listen =
      reinterpret_cast<PFN_vkCreateDebugUtilsMessengerEXT>(find(created, "vkCreateDebugUtilsMessengerEXT"));
  VkDebugUtilsMessengerEXT messenger = VK_NULL_HANDLE;
  check(listen(created, &listener, nullptr, &messenger), "starting validation");
  return created;
}

}  // namespace

VkInstance instance() {
  static VkInstance kept = create_instance();
  return kept;
}

void check(VkResult result, std::string_view doing) {
  switch (result) {
    case VK_SUCCESS: return;
    case VK_ERROR_INCOMPATIBLE_DRIVER:
      fail("there is no Vulkan driver. Install the GPU's, such as mesa-vulkan-drivers, or use --device cpu");
    case VK_ERROR_LAYER_NOT_PRESENT:
      fail("NIBBLE_VULKAN_VALIDATE is set, but Vulkan's validation layer is not installed");
    case VK_ERROR_OUT_OF_DEVICE_MEMORY:
      fail("the GPU ran out of memory while {}. Lower --gpu-memory-utilization, or stop what else uses it", doing);
    case VK_ERROR_OUT_OF_HOST_MEMORY: fail("the GPU's driver ran out of the host's memory while {}", doing);
    case VK_ERROR_DEVICE_LOST:
      fail(
          "the GPU was lost while {}: its driver reset it after a fault or a timeout, which dmesg may name. Lower "
          "--max-num-batched-tokens for a slow GPU, and try `nibble check --self-test`",
          doing);
    default: fail("Vulkan failed with VkResult {} while {}", static_cast<int>(result), doing);
  }
}

}  // namespace nibble::vulkan
