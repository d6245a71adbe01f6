#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace nibble {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// Tensors in a file need not be aligned.
template <class T>
T load_unaligned(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Rounds to the nearest, ties to even.
inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
  return static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

inline float f16_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16;
  const uint32_t shifted = uint32_t{bits & 0x7FFFU} << 13;
  if ((bits & 0x7C00) == 0x7C00) return std::bit_cast<float>(sign | shifted | 0x7F800000);
  // Multiplying moves the exponent to float32's bias, and normalizes subnormals on the way.
  return std::bit_cast<float>(sign | shifted) * 0x1p112F;
}

// Rounds to the nearest, ties to even.
uint16_t float_to_f16(float value);

// Rounds to the nearest, ties to even, and saturates.
inline uint8_t float_to_e4m3(float value) {
  const auto sign = static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 24 & 0x80);
  const float size = std::min(448.0F, std::fabs(value));
  // Adding 2^14 leaves a whole number of the smallest steps in the low bits.
  if (size < 0x1p-6F) return sign | static_cast<uint8_t>(std::bit_cast<uint32_t>(size + 0x1p14F));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - (120U << 23);
  return sign | static_cast<uint8_t>((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20);
}

// The finite-only "fn" variant: 0x7F and 0xFF are NaN.
float e4m3_to_float(uint8_t bits);
float e8m0_to_float(uint8_t bits);
float e2m1_to_float(uint8_t bits);

// SplitMix64's finalizer: a well-mixed value for each counter, with no state to share between threads.
constexpr uint64_t mix_bits(uint64_t counter) {
  uint64_t bits = counter + 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace nibble
