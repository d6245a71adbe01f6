#include "base/os/shared_module.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/error.h"

namespace nibble {
namespace {

std::filesystem::path find_module(std::string_view file) {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe", error).parent_path();
  for (const auto& path : {folder / file, folder.parent_path() / "lib" / "nibble" / file}) {
    if (std::filesystem::exists(path, error)) return path;
  }
  return {};
}

}  // namespace

void* find_module_entry(std::string_view file, const char* symbol, std::string_view remedy) {
  const std::filesystem::path path = find_module(file);
  if (path.empty()) fail("this nibble was built without {}. {}", file, remedy);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, symbol);
  if (entry == nullptr) fail("cannot open {}: {}", file, printable(dlerror()));
  return entry;
}

}  // namespace nibble
