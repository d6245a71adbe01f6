#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>

#define NIBBLE_ISA avx2
#define NIBBLE_INTEGER_DOTS
#define NIBBLE_INT16_DOTS
// On Zen 3, reading two slabs at a time gains an eighth, and four about as much again.
#define NIBBLE_STREAMS
#define NIBBLE_STAGES_E4M3

namespace nibble::cpu::avx2 {

inline constexpr char kName[] = "avx2";
inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;
inline constexpr int kWideShift = 128;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Quads = std::array<Words, 4>;

inline __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints load_u8(const void* from) { return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
inline Words load_u16(const void* from) { return Words(_mm256_cvtepu16_epi32(load_128(from))); }
inline Floats load_f16(const void* from) { return _mm256_cvtph_ps(load_128(from)); }

inline Floats load_e4m3(const void* from) {
  const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
  return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
}

inline void stage_e4m3(const void* from, void* halves) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(from)), 7);
  _mm256_storeu_si256(static_cast<__m256i*>(halves), _mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
}

inline Floats look_up(const float* table, Words indices) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), __m256i(indices)),
                          _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), __m256i(indices)),
                          __m256(indices << 28));
}

inline Ints round_to_ints(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }

inline void store_i8(void* to, Ints values) {
  const auto both = __m256i(values);
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
  _mm_storeu_si64(to, _mm_packs_epi16(halves, halves));
}

inline Words look_up_bytes(const uint8_t* table, Words indices) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), __m256i(indices)));
}

inline Ints dot_int16(Ints sums, Ints a, Ints b) {
  sums += Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
  // Stops the compiler from regrouping a tile's additions, which would need more registers than there are.
  asm("" : "+x"(sums));
  return sums;
}

inline Ints add_pairs(Ints sums, __m256i halves) { return dot_int16(sums, Ints(halves), Ints(_mm256_set1_epi16(1))); }

// Eight products of 31 by 127 fit in 16 bits.
inline Ints dot_small(Ints sums, const Quads& codes, const Quads& values) {
  __m256i halves = _mm256_maddubs_epi16(__m256i(codes[0]), __m256i(values[0]));
#pragma GCC unroll 4
  for (int quad = 1; quad < 4; ++quad) {
    halves = _mm256_add_epi16(halves, _mm256_maddubs_epi16(__m256i(codes[quad]), __m256i(values[quad])));
  }
  return add_pairs(sums, halves);
}

inline Words present_wide(Words codes) { return codes ^ 0x80808080; }

// Two products of 255 by 127 would saturate, so the codes are signed and their signs move to the values.
inline Ints dot_wide(Ints sums, const Quads& codes, const Quads& values) {
#pragma GCC unroll 4
  for (int quad = 0; quad < 4; ++quad) {
    const auto code = __m256i(codes[quad]);
    sums = add_pairs(sums, _mm256_maddubs_epi16(_mm256_abs_epi8(code), _mm256_sign_epi8(__m256i(values[quad]), code)));
  }
  return sums;
}

}  // namespace nibble::cpu::avx2
