#pragma once

#include <cstdint>
#include <cstring>

#include "base/numbers.h"

#define NIBBLE_ISA portable

// With no instruction for integer dot products, float32 ones are as quick.
namespace nibble::cpu::portable {

inline constexpr char kName[] = "portable";
inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

inline Ints load_u8(const void* from) {
  const auto* bytes = static_cast<const uint8_t*>(from);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

inline Words load_u16(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(8)));
  return __builtin_convertvector(load_unaligned<Halves>(from), Words);
}

inline Floats widen_f16(Words halves) {
  const Words size = halves & 0x7FFF;
  const Words normal = (size << 13) + (112 << 23);
  const auto subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24F);
  const Words bits = Ints(size) < 0x400 ? subnormal : Ints(size) < 0x7C00 ? normal : normal | 0x7F800000;
  return Floats(bits | (halves & 0x8000) << 16);
}

inline Floats load_f16(const void* from) { return widen_f16(load_u16(from)); }

inline Floats load_e4m3(const void* from) {
  const auto bytes = Words(load_u8(from));
  return widen_f16((bytes & 0x80) << 8 | (bytes & 0x7F) << 7);
}

inline Floats look_up(const float* table, Words indices) {
  indices &= 15;
  return Floats{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

}  // namespace nibble::cpu::portable
