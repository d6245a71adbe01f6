#pragma once

#include <arm_neon.h>

#include <array>
#include <cstdint>
#include <cstring>

#define NIBBLE_ISA neon
#define NIBBLE_INTEGER_DOTS

namespace nibble::cpu::neon {

inline constexpr char kName[] = "neon";
inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;
inline constexpr int kWideShift = 128;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Quads = std::array<Words, 1>;

inline uint8x8_t load_32(const void* from) {
  uint32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return vreinterpret_u8_u32(vdup_n_u32(word));
}

inline uint16x4_t load_64(const void* from) { return vreinterpret_u16_u8(vld1_u8(static_cast<const uint8_t*>(from))); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Ints load_u8(const void* from) { return Ints(vmovl_u16(vget_low_u16(vmovl_u8(load_32(from))))); }
inline Words load_u16(const void* from) { return vmovl_u16(load_64(from)); }
inline Floats load_f16(const void* from) { return vcvt_f32_f16(vreinterpret_f16_u16(load_64(from))); }

inline Floats load_e4m3(const void* from) {
  const int16x4_t shifted = vget_low_s16(vshll_n_s8(vreinterpret_s8_u8(load_32(from)), 7));
  return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(shifted, vdup_n_s16(0x4000))));
}

inline Floats look_up(const float* table, Words indices) {
  const Words bytes = (indices & 15) * 0x04040404 + 0x03020100;
  return Floats(vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table)), uint8x16_t(bytes)));
}

inline Ints round_to_ints(Floats values) { return vcvtnq_s32_f32(values); }

inline void store_i8(void* to, Ints values) {
  const int16x4_t halves = vmovn_s32(values);
  const int32_t word = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
  std::memcpy(to, &word, sizeof(word));
}

inline Words look_up_bytes(const uint8_t* table, Words indices) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

inline Words present_wide(Words codes) { return codes ^ 0x80808080; }

inline Ints dot_wide(Ints sums, const Quads& codes, const Quads& values) {
  return vdotq_s32(sums, int8x16_t(codes[0]), int8x16_t(values[0]));
}

inline Ints dot_small(Ints sums, const Quads& codes, const Quads& values) { return dot_wide(sums, codes, values); }

}  // namespace nibble::cpu::neon
