#include "backend/cpu/kernels/amx_product.h"

namespace nibble::cpu::avx512 {
namespace {

// The instructions as Intel's manual defines them, for registers of 16 rows of 64 bytes.
struct EmulatedUnit {
  static inline thread_local uint8_t registers[8][16][64];

  static void start() { std::memset(registers, 0, sizeof(registers)); }
  static void stop() {}

  template <int Tile>
  static void zero() {
    std::memset(registers[Tile], 0, sizeof(registers[Tile]));
  }

  template <int Tile>
  static void load(const void* from, int64_t stride) {
    for (int row = 0; row < 16; ++row) {
      std::memcpy(registers[Tile][row], static_cast<const char*>(from) + row * stride, 64);
    }
  }

  template <int Tile>
  static void store(void* to, int64_t stride) {
    for (int row = 0; row < 16; ++row) std::memcpy(static_cast<char*>(to) + row * stride, registers[Tile][row], 64);
  }

  template <int Sums, int Signed, int Unsigned>
  static void add_signed_by_unsigned() {
    for (int m = 0; m < 16; ++m) {
      for (int n = 0; n < 16; ++n) {
        auto sum = avx512::load<int32_t>(&registers[Sums][m][4 * n]);
        for (int k = 0; k < 64; ++k) {
          sum += static_cast<int8_t>(registers[Signed][m][k]) * registers[Unsigned][k / 4][4 * n + k % 4];
        }
        avx512::store(&registers[Sums][m][4 * n], sum);
      }
    }
  }
};

}  // namespace

Kernels emulated_amx_kernels() { return with_matrix_unit<EmulatedUnit>(); }

}  // namespace nibble::cpu::avx512
