#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/vulkan/loader.h"

namespace nibble::vulkan {

// The program's ThreadPool::for_each, as cuda/module.h explains.
using ForEach = void (*)(ThreadPool& pool, int64_t count, ThreadPool::Task task);

// What the module exports, under the name kModuleSymbol.
struct Module {
  const char* version;
  std::vector<VulkanDevice> (*devices)();
  std::unique_ptr<Backend> (*open)(const BackendOptions& options, ForEach for_each);
};

inline constexpr const char* kModuleSymbol = "nibble_vulkan_module";

}  // namespace nibble::vulkan
