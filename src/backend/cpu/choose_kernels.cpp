#include <string>

#include "backend/cpu/kernels.h"
#include "base/error.h"
#include "base/os/environment.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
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
const Kernels& amx_kernels();
}  // namespace avx512
namespace neon {
extern const Kernels kKernels;
}

#if defined(__x86_64__)
namespace {

// Linux lets a process use the tile registers only once it has asked.
bool may_use_amx() {
  constexpr unsigned kTilesAndInt8 = 3U << 24;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesAndInt8) == kTilesAndInt8 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported = {&portable::kKernels};
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return supported;
  supported.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported.push_back(&avx512::kKernels);
    if (may_use_amx()) supported.push_back(&avx512::amx_kernels());
  }
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) supported.push_back(&neon::kKernels);
#endif
  return supported;
}

const Kernels& choose_kernels() {
  const std::vector<const Kernels*> supported = supported_kernels();
  const std::string_view wanted = environment("NIBBLE_CPU_ISA");
  if (wanted.empty()) return *supported.back();
  std::string names;
  for (const Kernels* kernels : supported) {
    if (wanted == kernels->name) return *kernels;
    names += fmt::format("{}{}", names.empty() ? "" : ", ", kernels->name);
  }
  fail("NIBBLE_CPU_ISA is '{}', but this processor runs only these: {}. Name one of them, or unset it.",
       printable(wanted), names);
}

}  // namespace nibble::cpu
