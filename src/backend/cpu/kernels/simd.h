#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

// The per-instruction-set layer. Arithmetic, comparisons and shifts come from the compiler's vector extensions, so
// each layer adds only:
//   Floats, Ints, Words       kLanes of float, int32_t and uint32_t; there are kRegisters registers
//   multiply_add              fused where the hardware can
//   load_u8, load_u16         widened to 32 bits
//   load_f16
//   load_e4m3                 the values over kE4m3Factor
//   look_up                   16 floats by the low 4 bits of each lane
//   round_to_ints
// and, if it defines NIBBLE_INTEGER_DOTS:
//   store_i8                  narrowed from 32 bits
//   look_up_bytes             16 bytes by each byte
//   Quads                     the vectors, of four bytes a lane, that one dot product takes
//   dot_small, dot_wide       for each lane, adds codes times signed bytes. Small codes are below 32. Wide codes come
//                             through present_wide, which takes kWideShift from each.
// and, if it defines NIBBLE_STAGES_E4M3, as that is faster than load_e4m3:
//   stage_e4m3                stores the same values of 2 * kLanes codes, for load_f16
// and, if it defines NIBBLE_INT16_DOTS:
//   dot_int16                 for each lane, adds the products of two pairs
// and, if it defines NIBBLE_BF16_DOTS:
//   has_bf16_dots             whether this processor does
//   dot_bf16                  for each lane, adds the products of two pairs
//
// Everything in this folder lives in the namespace NIBBLE_ISA. Otherwise the linker could give a plain caller a copy
// of an inline function that was compiled with wider instructions.
#if defined(NIBBLE_ISA_AVX512)
#include "backend/cpu/kernels/simd_avx512.h"
#elif defined(NIBBLE_ISA_AVX2)
#include "backend/cpu/kernels/simd_avx2.h"
#elif defined(NIBBLE_ISA_NEON)
#include "backend/cpu/kernels/simd_neon.h"
#else
#include "backend/cpu/kernels/simd_portable.h"
#endif

// Tiles stay in registers only if every loop over them is unrolled and every function that takes them is inlined.
#ifdef __SANITIZE_ADDRESS__
#define NIBBLE_UNROLL  // with a check at every access, unrolled tiles take many minutes to compile
#else
#define NIBBLE_UNROLL _Pragma("GCC unroll 16")
#endif
#define NIBBLE_INLINE [[gnu::always_inline]] inline

namespace nibble::cpu::NIBBLE_ISA {

inline constexpr int kCacheLine = 64;
inline constexpr float kE4m3Factor = 256;

template <class T>
NIBBLE_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
NIBBLE_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

// Fetches the next bytes, and moves past them.
template <int Bytes>
NIBBLE_INLINE void prefetch(const std::byte*& ahead) {
  NIBBLE_UNROLL
  for (int line = 0; line < Bytes; line += kCacheLine) __builtin_prefetch(ahead + line);
  ahead += Bytes;
}

template <class To, class From>
NIBBLE_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

NIBBLE_INLINE Floats splat(float value) { return value - Floats{}; }
NIBBLE_INLINE Ints splat(int32_t value) { return value - Ints{}; }
NIBBLE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
NIBBLE_INLINE Floats load_bf16(const void* from) { return bits_as<Floats>(load_u16(from) << 16); }

// For vectors and scalars. If either is NaN, the result is `b`.
template <class T>
NIBBLE_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
NIBBLE_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

NIBBLE_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class Vector, class Combine>
NIBBLE_INLINE auto fold_lanes(Vector values, Combine combine) {
  if constexpr (sizeof(Vector) == 64) {
    return fold_lanes(combine(__builtin_shufflevector(values, values, 0, 1, 2, 3, 4, 5, 6, 7),
                              __builtin_shufflevector(values, values, 8, 9, 10, 11, 12, 13, 14, 15)),
                      combine);
  } else if constexpr (sizeof(Vector) == 32) {
    return fold_lanes(combine(__builtin_shufflevector(values, values, 0, 1, 2, 3),
                              __builtin_shufflevector(values, values, 4, 5, 6, 7)),
                      combine);
  } else {
    values = combine(values, __builtin_shufflevector(values, values, 2, 3, 0, 1));
    return combine(values, __builtin_shufflevector(values, values, 1, 0, 3, 2))[0];
  }
}

template <class Vector>
NIBBLE_INLINE auto sum_of_lanes(Vector values) {
  return fold_lanes(values, [](auto a, auto b) { return a + b; });
}

template <class Vector>
NIBBLE_INLINE auto largest_lane(Vector values) {
  return fold_lanes(values, [](auto a, auto b) { return larger(a, b); });
}

// Within two units in the last place, and exactly 1 at 0. Results too small to matter are 0, since subnormal numbers
// are slow, and those too large are about 1e38.
NIBBLE_INLINE Floats exponential(Floats x) {
  constexpr float kLowest = -80;
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const Floats held = smaller(splat(88.0F), larger(splat(kLowest), x));
  const Floats shifted = multiply_add(held, splat(1.44269504F), splat(kRounder));
  const Floats twos = shifted - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const Floats rest = multiply_add(twos, splat(2.12194440e-4F), multiply_add(twos, splat(-0.693359375F), held));
  Floats series = splat(1.0F / 5040);
  NIBBLE_UNROLL
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = multiply_add(series, rest, splat(term));
  }
  const auto power = bits_as<Floats>((bits_as<Words>(shifted) + 127) << 23);
  return x < kLowest ? Floats{} : series * power;
}

// Calls visit(i, j, left(i), right(j)) for every pair. The side with fewer waits in registers while the other passes.
template <int Lefts, int Rights, class Left, class Right, class Visit>
NIBBLE_INLINE void for_each_pair(const Left& left, const Right& right, const Visit& visit) {
  if constexpr (Lefts < Rights) {
    for_each_pair<Rights, Lefts>(right, left, [&](int j, int i, const auto& b, const auto& a) { visit(i, j, a, b); });
  } else {
    decltype(right(0)) held[Rights];
    NIBBLE_UNROLL
    for (int j = 0; j < Rights; ++j) held[j] = right(j);
    NIBBLE_UNROLL
    for (int i = 0; i < Lefts; ++i) {
      const auto passing = left(i);
      NIBBLE_UNROLL
      for (int j = 0; j < Rights; ++j) visit(i, j, passing, held[j]);
    }
  }
}

// Calls `body` with `count`, from 1 to Most, as a constant.
template <int Most, class Body>
NIBBLE_INLINE void with_constant(int count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace nibble::cpu::NIBBLE_ISA
