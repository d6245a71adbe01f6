#include "backend/cuda/loader.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "backend/cuda/costs.h"
#include "backend/cuda/module.h"
#include "base/error.h"
#include "base/os/shared_module.h"

namespace nibble {
namespace {

const cuda::Module& open_module() {
  const auto& module = *static_cast<const cuda::Module*>(find_module_entry(
      "libnibble_cuda.so", cuda::kModuleSymbol, "Build it with nvcc on the PATH, or use --device cpu"));
  if (std::string_view(module.version) != NIBBLE_CUDA_MODULE_VERSION) {
    fail("the CUDA module is from nibble {}, but this is nibble {}. Build or install the two together",
         printable(module.version), NIBBLE_CUDA_MODULE_VERSION);
  }
  return module;
}

}  // namespace

std::unique_ptr<Backend> open_cuda_backend(const BackendOptions& options) {
  return open_module().open(options,
                            [](ThreadPool& pool, int64_t count, ThreadPool::Task task) { pool.for_each(count, task); });
}

int cuda_device_count() {
  try {
    return open_module().device_count();
  } catch (const Error&) {
    return 0;
  }
}

std::string why_gpu_is_unusable() {
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr && !std::filesystem::exists("/dev/nvidiactl")) return "";
  try {
    ThreadPool pool(1);
    open_cuda_backend({.pool = &pool});
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

void load_cuda_kernels_eagerly() { setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/0); }

std::unique_ptr<DeviceCosts> cuda_costs(Precision precision) { return std::make_unique<cuda::Costs>(precision); }

}  // namespace nibble
