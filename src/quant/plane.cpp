#include "quant/plane.h"

#include <cmath>

namespace nibble {
namespace {

float fp6_to_float(uint32_t field, int mantissa_bits, int bias) {
  const uint32_t mantissa = field & ((1U << mantissa_bits) - 1);
  const auto exponent = static_cast<int>((field & 0x1F) >> mantissa_bits);
  const uint32_t significand = exponent == 0 ? mantissa : mantissa | 1U << mantissa_bits;
  const float size = std::ldexp(static_cast<float>(significand), (exponent == 0 ? 1 : exponent) - bias - mantissa_bits);
  return (field & 0x20) != 0 ? -size : size;
}

}  // namespace

float element_value(Element element, int bits, uint32_t field) {
  const int64_t half = int64_t{1} << (bits - 1);
  switch (element) {
    case Element::unsigned_int:
    case Element::table: return static_cast<float>(field);
    case Element::signed_int: return static_cast<float>((field ^ half) - half);
    case Element::offset_int: return static_cast<float>(field - half);
    case Element::e2m1: return e2m1_to_float(static_cast<uint8_t>(field));
    case Element::e2m3: return fp6_to_float(field, 3, 1);
    case Element::e3m2: return fp6_to_float(field, 2, 3);
    case Element::e4m3: return e4m3_to_float(static_cast<uint8_t>(field));
    case Element::e8m0: return e8m0_to_float(static_cast<uint8_t>(field));
    case Element::f16: return f16_to_float(static_cast<uint16_t>(field));
    case Element::bf16: return bf16_to_float(static_cast<uint16_t>(field));
    case Element::f32: break;
  }
  return std::bit_cast<float>(field);
}

}  // namespace nibble
