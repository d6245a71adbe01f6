#include "backend/vulkan/loader.h"

#include <string_view>

#include "backend/vulkan/costs.h"
#include "backend/vulkan/module.h"
#include "base/error.h"
#include "base/os/shared_module.h"

namespace nibble {
namespace {

const vulkan::Module& open_module() {
  const auto& module = *static_cast<const vulkan::Module*>(find_module_entry(
      "libnibble_vulkan.so", vulkan::kModuleSymbol, "Build it with glslc on the PATH, or use --device cpu"));
  if (std::string_view(module.version) != NIBBLE_VULKAN_MODULE_VERSION) {
    fail("the Vulkan module is from nibble {}, but this is nibble {}. Build or install the two together",
         printable(module.version), NIBBLE_VULKAN_MODULE_VERSION);
  }
  return module;
}

}  // namespace

std::vector<VulkanDevice> vulkan_devices() { return open_module().devices(); }

std::vector<int> worthwhile_vulkan_devices() {
  std::vector<int> numbers;
  try {
    for (int number = 0; const VulkanDevice& device : vulkan_devices()) {
      if (device.usable && device.beats_cpu) numbers.push_back(number);
      ++number;
    }
  } catch (const Error&) {
    return {};
  }
  return numbers;
}

std::unique_ptr<Backend> open_vulkan_backend(const BackendOptions& options) {
  return open_module().open(options,
                            [](ThreadPool& pool, int64_t count, ThreadPool::Task task) { pool.for_each(count, task); });
}

std::unique_ptr<DeviceCosts> vulkan_costs(Precision precision) { return std::make_unique<vulkan::Costs>(precision); }

}  // namespace nibble
