#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/simd.h"

// Reading the parts of a group of packed weights, for the vector of rows that starts at `row`.
namespace nibble::cpu::NIBBLE_ISA {

inline constexpr int kSlabVectors = kSlabRows / kLanes;

// The hardware's prefetcher falls behind once arithmetic spaces out the reads.
inline constexpr int kPrefetchDistance = 6144;

NIBBLE_INLINE void prefetch_group_header(const Weights& weights, const std::byte* group,
                                         int distance = kPrefetchDistance) {
  for (int line = 0; line < weights.codes_offset; line += kCacheLine) {
    __builtin_prefetch(group + distance + line);
  }
}

NIBBLE_INLINE Floats load_e8m0(const std::byte* from) {
  const Ints exponents = load_u8(from);
  // The lowest is subnormal and the highest NaN, and both take the first bit of the fraction.
  const Ints extreme = (exponents == 0) | (exponents == 255);
  return bits_as<Floats>(exponents << 23 | (extreme & 1 << 22));
}

NIBBLE_INLINE Floats load_scales(ScaleKind kind, const std::byte* group, int row) {
  switch (kind) {
    case ScaleKind::f16: return load_f16(group + 2 * row);
    case ScaleKind::bf16: return load_bf16(group + 2 * row);
    case ScaleKind::e8m0: return load_e8m0(group + row);
    case ScaleKind::e4m3: return load_e4m3(group + row) * kE4m3Factor;
    default: return load<Floats>(group + 4 * row);
  }
}

NIBBLE_INLINE Words load_words(const std::byte* codes, size_t word, int row) {
  return load<Words>(codes + (word * kSlabRows + row) * sizeof(uint32_t));
}

// A column of a group, counted from the step at `codes`, before its zero point and scale.
template <CodeKind Kind>
NIBBLE_INLINE Floats load_codes(const std::byte* codes, unsigned col, int row, const float* table) {
  if constexpr (Kind == CodeKind::fp8) {
    return load_e4m3(codes + col * kSlabRows + row);
  } else if constexpr (Kind == CodeKind::int8) {
    return to_floats(bits_as<Ints>(load_words(codes, col / 4, row) >> (col % 4 * 8) & 255));
  } else {
    const Words nibbles = load_words(codes, col / 8, row) >> (col % 4 * 8 + col % 8 / 4 * 4);
    return Kind == CodeKind::int4 ? to_floats(bits_as<Ints>(nibbles & 15)) : look_up(table, nibbles);
  }
}

template <CodeKind Kind>
inline constexpr int kStepBytes = kSlabRows * kStepColumns * code_bits(Kind) / 8;

}  // namespace nibble::cpu::NIBBLE_ISA
