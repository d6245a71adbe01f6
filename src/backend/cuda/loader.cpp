#include "backend/cuda/loader.h"

#include <dlfcn.h>

#include <filesystem>
#include <string_view>

#include "backend/cuda/costs.h"
#include "backend/cuda/module.h"
#include "base/error.h"

namespace nibble {
namespace {

constexpr const char* kModuleFile = "libnibble_cuda.so";

std::filesystem::path find_module() {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe", error).parent_path();
  for (const auto& path : {folder / kModuleFile, folder.parent_path() / "lib" / "nibble" / kModuleFile}) {
    if (std::filesystem::exists(path, error)) return path;
  }
  fail("this nibble has no CUDA module ({} is not in {}). Build it with nvcc on the PATH, or use --device cpu",
       kModuleFile, printable(folder.string()));
}

// The module is never closed, as its code must outlive every backend and every Error that it throws.
const cuda::Module& open_module() {
  const std::filesystem::path path = find_module();
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) fail("cannot open the CUDA module: {}", printable(dlerror()));
  const auto* module = static_cast<const cuda::Module*>(dlsym(library, cuda::kModuleSymbol));
  if (module == nullptr || std::string_view(module->version) != NIBBLE_CUDA_MODULE_VERSION) {
    fail("{} is not the CUDA module of nibble {}. Build or install the two together", printable(path.string()),
         NIBBLE_CUDA_MODULE_VERSION);
  }
  return *module;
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

std::unique_ptr<DeviceCosts> cuda_costs(Precision precision) { return std::make_unique<cuda::Costs>(precision); }

}  // namespace nibble
