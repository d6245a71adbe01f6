#include "backend/cpu/kernels/amx_product.h"

namespace nibble::cpu::avx512 {
namespace {

struct alignas(kCacheLine) TileConfig {
  uint8_t palette = 1;
  uint8_t start_row = 0;
  uint8_t reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

constexpr TileConfig kConfig;

// GCC 12's intrinsics do not tell the compiler which memory these touch.
struct MatrixUnit {
  static void start() { asm volatile("ldtilecfg %0" ::"m"(kConfig)); }
  static void stop() { asm volatile("tilerelease"); }

  template <int Tile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
  }

  template <int Tile>
  static void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "n"(Tile) : "memory");
  }

  template <int Tile>
  static void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "n"(Tile) : "memory");
  }

  template <int Sums, int Signed, int Unsigned>
  static void add_signed_by_unsigned() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(Signed), "n"(Unsigned));
  }
};

}  // namespace

const Kernels& amx_kernels() {
  static const Kernels kAmx = with_matrix_unit<MatrixUnit>();
  return kAmx;
}

}  // namespace nibble::cpu::avx512
