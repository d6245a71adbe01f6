#pragma once

#include <cstdint>
#include <memory>

#include "backend/devices.h"

namespace nibble::cuda {

// The module must not run its own copy of ThreadPool::for_each: the standard library keeps the waiters on an atomic
// in a table of which each binary has its own, so the program's workers would never be woken.
using ForEach = void (*)(ThreadPool& pool, int64_t count, ThreadPool::Task task);

// What the module exports, under the name kModuleSymbol.
struct Module {
  const char* version;
  int (*device_count)();
  std::unique_ptr<Backend> (*open)(const BackendOptions& options, ForEach for_each);
};

inline constexpr const char* kModuleSymbol = "nibble_cuda_module";

}  // namespace nibble::cuda
