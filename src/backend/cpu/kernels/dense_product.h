#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/float_tile.h"

// Products with dense weights. They are row-major, so here lanes are columns.
namespace nibble::cpu::NIBBLE_ISA {

template <CodeKind Kind>
NIBBLE_INLINE Floats load_dense(const std::byte* from) {
  if constexpr (Kind == CodeKind::bf16) return load_bf16(from);
  if constexpr (Kind == CodeKind::f16) return load_f16(from);
  return load<Floats>(from);
}

template <CodeKind Kind>
void widen(const std::byte* codes, int64_t count, float* values) {
  for (int64_t at = 0; at < count; at += kLanes) store(values + at, load_dense<Kind>(codes + at * code_bits(Kind) / 8));
}

inline void widen_row(const Weights& weights, int64_t row, float* values) {
  auto* convert = widen<CodeKind::f32>;
  if (weights.codes == CodeKind::bf16) convert = widen<CodeKind::bf16>;
  if (weights.codes == CodeKind::f16) convert = widen<CodeKind::f16>;
  convert(weights.data + row * (weights.slab_bytes / kSlabRows), weights.cols, values);
}

template <CodeKind Kind>
struct WidenedDot {
  static constexpr int kWeightBytes = kLanes * code_bits(Kind) / 8;
  NIBBLE_INLINE static Floats load_weights(const std::byte* from) { return load_dense<Kind>(from); }
  NIBBLE_INLINE static Floats add(Floats inputs, Floats weights, Floats sums) {
    return multiply_add(inputs, weights, sums);
  }
};

#ifdef NIBBLE_BF16_DOTS
struct Bf16Dot {
  static constexpr int kWeightBytes = sizeof(Floats);
  NIBBLE_INLINE static Floats load_weights(const std::byte* from) { return load<Floats>(from); }
  NIBBLE_INLINE static Floats add(Floats inputs, Floats weights, Floats sums) {
    return dot_bf16(inputs, weights, sums);
  }
};
#endif

inline constexpr int kDenseTileRows = 4;
inline constexpr int kDenseTileTokens = kRegisters == 32 ? 6 : 3;

// Rows past the matrix's end repeat its last.
template <class Dot, int Tokens>
[[gnu::flatten]] void multiply_dense_tile(const Weights& weights, int64_t first_row, const std::byte* inputs,
                                          int64_t token_bytes, float* products) {
  const int64_t row_bytes = weights.slab_bytes / kSlabRows;
  const std::byte* rows[kDenseTileRows];
  for (int row = 0; row < kDenseTileRows; ++row) {
    rows[row] = weights.data + smaller(first_row + row, weights.rows - 1) * row_bytes;
  }
  // The next tile is fetched from start to end, as its rows alone are too short for the hardware to run ahead.
  const std::byte* ahead = rows[0] + kDenseTileRows * row_bytes;
  Floats sums[Tokens][kDenseTileRows] = {};
  for (int64_t at = 0; at < row_bytes; at += Dot::kWeightBytes, inputs += sizeof(Floats)) {
    prefetch<kDenseTileRows * Dot::kWeightBytes>(ahead);
    const auto input = [&](int token) { return load<Floats>(inputs + token * token_bytes); };
    const auto weight = [&](int row) { return Dot::load_weights(rows[row] + at); };
    for_each_pair<Tokens, kDenseTileRows>(input, weight, [&](int token, int row, Floats values, Floats row_weights) {
      sums[token][row] = Dot::add(values, row_weights, sums[token][row]);
    });
  }
  NIBBLE_UNROLL
  for (int token = 0; token < Tokens; ++token) {
    NIBBLE_UNROLL
    for (int row = 0; row < kDenseTileRows; ++row) products[token * kSlabRows + row] = sum_of_lanes(sums[token][row]);
  }
}

template <class Dot>
void multiply_dense(const Weights& weights, int64_t slab, const InputForm& form, const std::byte* inputs, int tokens,
                    float* products) {
  const int64_t rows = smaller<int64_t>(kSlabRows, weights.rows - slab * kSlabRows);
  // Few tokens wait in the cache while the weights stream by once. Many would not fit, so a run of weights waits.
  constexpr int64_t kRunBytes = 256 << 10;
  int64_t run = tokens <= 2 * kDenseTileTokens ? kDenseTileRows : kSlabRows;
  while (run > kDenseTileRows && run * weights.slab_bytes / kSlabRows > kRunBytes) run /= 2;
  for (int64_t start = 0; start < rows; start += run) {
    for_each_tile<kDenseTileTokens>(tokens, [&](int first, auto count) {
      for (int64_t row = start; row < smaller(start + run, rows); row += kDenseTileRows) {
        multiply_dense_tile<Dot, count>(weights, slab * kSlabRows + row, inputs + first * form.token_bytes,
                                        form.token_bytes, products + first * kSlabRows + row);
      }
    });
  }
}

template <class Dot>
[[gnu::flatten]] void multiply_picked_rows(const Weights& weights, const int32_t* picks, int64_t count,
                                           const std::byte* input, float* products) {
  const int64_t row_bytes = weights.slab_bytes / kSlabRows;
  for (int64_t first = 0; first < count; first += kDenseTileRows) {
    const std::byte* rows[2 * kDenseTileRows];  // and then the next tile's
    for (int row = 0; row < 2 * kDenseTileRows; ++row) {
      rows[row] = weights.data + picks[smaller(first + row, count - 1)] * row_bytes;
    }
    Floats sums[kDenseTileRows] = {};
    const std::byte* values = input;
    for (int64_t at = 0; at < row_bytes; at += Dot::kWeightBytes, values += sizeof(Floats)) {
      NIBBLE_UNROLL
      for (int row = 0; row < kDenseTileRows; ++row) {
        __builtin_prefetch(rows[kDenseTileRows + row] + at);
        sums[row] = Dot::add(load<Floats>(values), Dot::load_weights(rows[row] + at), sums[row]);
      }
    }
    NIBBLE_UNROLL
    for (int row = 0; row < kDenseTileRows; ++row) {
      if (first + row < count) products[first + row] = sum_of_lanes(sums[row]);
    }
  }
}

}  // namespace nibble::cpu::NIBBLE_ISA
