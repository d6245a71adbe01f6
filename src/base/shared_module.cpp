#include "base/shared_module.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/error.h"

namespace nibble {

void* find_module_entry(std::string_view file, const char* symbol, std::string_view remedy) {
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe", error).parent_path();
  for (const auto& path : {folder / file, folder.parent_path() / "lib" / "nibble" / file}) {
    if (!std::filesystem::exists(path, error)) continue;
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = library == nullptr ? nullptr : dlsym(library, symbol);
    if (entry == nullptr) fail("cannot open {}: {}. {}", file, printable(dlerror()), remedy);
    return entry;
  }
  fail("this nibble has no {} (it is not in {}). {}", file, printable(folder.string()), remedy);
}

}  // namespace nibble
