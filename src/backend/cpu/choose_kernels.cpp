#include <cstdlib>
#include <string>

#include "backend/cpu/kernels.h"
#include "base/error.h"

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace nibble::cpu {

// Only those of the machine's own architecture are built.
namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported = {&portable::kKernels};
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return supported;
  supported.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported.push_back(&avx512::kKernels);
  }
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) supported.push_back(&neon::kKernels);
#endif
  return supported;
}

const Kernels& choose_kernels() {
  const std::vector<const Kernels*> supported = supported_kernels();
  const char* wanted = std::getenv("NIBBLE_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') return *supported.back();
  std::string names;
  for (const Kernels* kernels : supported) {
    if (std::string_view(wanted) == kernels->name) return *kernels;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", kernels->name);
  }
  fail("NIBBLE_CPU_ISA is '{}', but this processor runs only these: {}. Name one of them, or unset it.",
       printable(wanted), names);
}

}  // namespace nibble::cpu
