#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/simd.h"
#include "backend/formulas.h"

// Kernels over one row of floats, of any length.
namespace nibble::cpu::NIBBLE_ISA {

// The first `count` floats, or a whole vector of them; other lanes hold `filler`.
NIBBLE_INLINE Floats load_up_to(const float* from, int64_t count, float filler = 0) {
  if (count >= kLanes) [[likely]] {
    return load<Floats>(from);
  }
  Floats values = splat(filler);
  std::memcpy(&values, from, count * sizeof(float));
  return values;
}

NIBBLE_INLINE void store_up_to(float* to, int64_t count, Floats values) {
  if (count >= kLanes) [[likely]] {
    return store(to, values);
  }
  const Floats part = values;
  std::memcpy(to, &part, count * sizeof(float));
}

inline float sum(const float* values, int64_t count) {
  Floats sums{};
  for (int64_t at = 0; at < count; at += kLanes) sums += load_up_to(values + at, count - at);
  return sum_of_lanes(sums);
}

inline float sum_squares(const float* values, int64_t count) {
  Floats sums{};
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats value = load_up_to(values + at, count - at);
    sums = multiply_add(value, value, sums);
  }
  return sum_of_lanes(sums);
}

// value * sigmoid(x)
NIBBLE_INLINE Floats times_sigmoid(Floats value, Floats x) { return value / (1.0F + exponential(-x)); }

// x * Phi(x), with the normal tail from formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7 of it.
NIBBLE_INLINE Floats gelu(Floats x) {
  const Floats t = 1.0F / multiply_add(larger(-x, x), splat(0.2316419F), splat(1.0F));
  Floats series = splat(0.5307027F);
  NIBBLE_UNROLL
  for (const float term : {-0.7265760F, 0.7107069F, -0.1422484F, 0.1274148F}) {
    series = multiply_add(series, t, splat(term));
  }
  const Floats tail = series * t * exponential(-0.5F * x * x);
  return x * (x < 0 ? tail : 1.0F - tail);
}

NIBBLE_INLINE Floats gelu_tanh(Floats x) { return times_sigmoid(x, kGeluSlope * x * (1.0F + kGeluCubic * x * x)); }

NIBBLE_INLINE Floats combine(Activation activation, Floats gate, Floats up) {
  switch (activation) {
    case Activation::silu: return times_sigmoid(gate, gate) * up;
    case Activation::gelu_tanh: return gelu_tanh(gate) * up;
    case Activation::plain_gelu_tanh: return gelu_tanh(gate);
    case Activation::relu: return larger(Floats{}, gate) * up;
    case Activation::gelu: return gelu(gate);
    case Activation::tanh: return times_sigmoid(splat(2.0F), 2.0F * gate) - 1.0F + 0.0F * gate;
    case Activation::clamped_swish: break;
  }
  gate = smaller(splat(kSwishLimit), gate);
  up = smaller(splat(kSwishLimit), larger(splat(-kSwishLimit), up));
  return times_sigmoid(gate, kSwishSlope * gate) * (up + 1.0F);
}

inline void activate(Activation activation, const float* gates, const float* ups, float* results, int64_t count) {
  int64_t at = 0;
  // An encoder spends long enough here for the choice and the bounds to matter.
  for (; activation == Activation::gelu && at + kLanes <= count; at += kLanes) {
    store(results + at, gelu(load<Floats>(gates + at)));
  }
  for (; at < count; at += kLanes) {
    const int64_t left = count - at;
    store_up_to(results + at, left, combine(activation, load_up_to(gates + at, left), load_up_to(ups + at, left)));
  }
}

inline void exponentiate(float* values, int64_t count, float largest, float factor) {
  for (int64_t at = 0; at < count; at += kLanes) {
    store_up_to(values + at, count - at, exponential((load_up_to(values + at, count - at) - largest) * factor));
  }
}

inline void soft_cap(float* values, int64_t count, float cap) {
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats value = load_up_to(values + at, count - at);
    store_up_to(values + at, count - at, times_sigmoid(splat(2 * cap), value * (2 / cap)) - cap);
  }
}

// Rounds to the nearest, ties to even.
inline void narrow_to_bf16(const float* values, std::byte* halves, int64_t count) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  for (int64_t at = 0; at < count; at += kLanes) {
    const auto bits = load<Words>(values + at);
    const Words rounded = (bits & 0x7FFFFFFF) > 0x7F800000 ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
    store(halves + 2 * at, __builtin_convertvector(rounded >> 16, Halves));
  }
}

inline float largest(const float* values, int64_t count) {
  Floats best = splat(values[0]);
  Floats zero_if_finite{};
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats value = load_up_to(values + at, count - at, values[0]);
    best = larger(best, value);
    zero_if_finite += value * 0.0F;
  }
  return largest_lane(best) + sum_of_lanes(zero_if_finite);
}

inline int32_t read_through(const std::byte* data, int64_t bytes, int streams) {
  const int64_t length = bytes / streams;
  Words checksum{};
  for (int64_t at = 0; at < length; at += 2 * kCacheLine) {
    for (int stream = 0; stream < streams; ++stream) {
      NIBBLE_UNROLL
      for (int part = 0; part < 2 * kCacheLine; part += sizeof(Words)) {
        checksum ^= load<Words>(data + stream * length + at + part);
      }
    }
  }
  return static_cast<int32_t>(sum_of_lanes(checksum));
}

}  // namespace nibble::cpu::NIBBLE_ISA
