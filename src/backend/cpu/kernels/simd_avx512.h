#pragma once

// GCC 12 warns about the undefined vectors in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <array>
#include <cstdint>

#define NIBBLE_ISA avx512
#define NIBBLE_INTEGER_DOTS
#define NIBBLE_INT16_DOTS
#define NIBBLE_BF16_DOTS

namespace nibble::cpu::avx512 {

inline constexpr char kName[] = "avx512";
inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;
inline constexpr int kWideShift = 0;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Quads = std::array<Words, 1>;

inline __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
inline __m256i load_256(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints load_u8(const void* from) { return Ints(_mm512_cvtepu8_epi32(load_128(from))); }
inline Words load_u16(const void* from) { return Words(_mm512_cvtepu16_epi32(load_256(from))); }
inline Floats load_f16(const void* from) { return _mm512_cvtph_ps(load_256(from)); }

inline Floats load_e4m3(const void* from) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(from)), 7);
  return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
}

inline Floats look_up(const float* table, Words indices) {
  return _mm512_permutexvar_ps(__m512i(indices), _mm512_loadu_ps(table));
}

inline Ints round_to_ints(Floats values) { return Ints(_mm512_cvtps_epi32(values)); }

inline void store_i8(void* to, Ints values) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(values)));
}

inline Words look_up_bytes(const uint8_t* table, Words indices) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), __m512i(indices)));
}

inline Words present_wide(Words codes) { return codes; }

inline Ints dot_wide(Ints sums, const Quads& codes, const Quads& values) {
  // As an intrinsic, GCC 12 copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes[0]), "v"(values[0]));
  return sums;
}

inline Ints dot_small(Ints sums, const Quads& codes, const Quads& values) { return dot_wide(sums, codes, values); }

inline Ints dot_int16(Ints sums, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

inline bool has_bf16_dots() { return __builtin_cpu_supports("avx512bf16"); }

inline Floats dot_bf16(Floats a, Floats b, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

}  // namespace nibble::cpu::avx512
