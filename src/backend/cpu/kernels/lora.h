#pragma once

#include "backend/cpu/kernels/rows.h"

// LoRA's two thin products, for one row.
namespace nibble::cpu::NIBBLE_ISA {

template <bool kBf16>
NIBBLE_INLINE Floats load_factor(const FactorRows& factor, int k, int64_t col) {
  const int64_t at = k * factor.stride + col;
  if constexpr (kBf16) return load_bf16(factor.data + 2 * at);
  return load<Floats>(factor.data + 4 * at);
}

template <bool kBf16>
void shrink_by(const FactorRows& a, const float* values, float* low) {
  for (int first = 0; first < a.rank; first += kShrinkRanks) {
    Floats sums[kShrinkRanks] = {};
    for (int64_t col = 0; col < a.width; col += kLanes) {
      const Floats value = load_up_to(values + col, a.width - col);
      NIBBLE_UNROLL
      for (int k = 0; k < kShrinkRanks; ++k) {
        sums[k] = multiply_add(load_factor<kBf16>(a, smaller(first + k, a.rank - 1), col), value, sums[k]);
      }
    }
    for (int k = 0; k < kShrinkRanks && first + k < a.rank; ++k) low[first + k] = sum_of_lanes(sums[k]);
  }
}

template <bool kBf16>
void expand_by(const FactorRows& b, const float* low, float* results) {
  constexpr int kVectors = kColumnMultiple / kLanes;
  for (int64_t first = 0; first < b.width; first += kColumnMultiple) {
    Floats sums[kVectors] = {};
    for (int k = 0; k < b.rank; ++k) {
      NIBBLE_UNROLL
      for (int64_t part = 0; part < kVectors; ++part) {
        sums[part] = multiply_add(load_factor<kBf16>(b, k, first + part * kLanes), splat(low[k]), sums[part]);
      }
    }
    NIBBLE_UNROLL
    for (int64_t part = 0; part < kVectors; ++part) {
      const int64_t col = first + part * kLanes;
      if (col >= b.width) break;
      store_up_to(results + col, b.width - col, load_up_to(results + col, b.width - col) + sums[part]);
    }
  }
}

inline void shrink(const FactorRows& a, const float* values, float* low) {
  (a.bf16 ? shrink_by<true> : shrink_by<false>)(a, values, low);
}

inline void expand(const FactorRows& b, const float* low, float* results) {
  (b.bf16 ? expand_by<true> : expand_by<false>)(b, low, results);
}

}  // namespace nibble::cpu::NIBBLE_ISA
