#pragma once

#include "backend/cpu/kernels/float_tile.h"
#include "backend/cpu/kernels/slab.h"

// Products with float32 activations.
namespace nibble::cpu::NIBBLE_ISA {

// Column `col` of a step, before its zero point and scale.
template <CodeKind Kind>
NIBBLE_INLINE Floats load_codes(const std::byte* codes, int col, int row, const float* table) {
  if constexpr (Kind == CodeKind::fp8) {
    return load_e4m3(codes + col * kSlabRows + row);
  } else if constexpr (Kind == CodeKind::int8) {
    return to_floats(bits_as<Ints>(load_words(codes, col / 4, row) >> (col % 4 * 8) & 255));
  } else {
    const Words nibbles = load_words(codes, col / 8, row) >> (col % 4 * 8 + col % 8 / 4 * 4);
    return Kind == CodeKind::int4 ? to_floats(bits_as<Ints>(nibbles & 15)) : look_up(table, nibbles);
  }
}

// Writes one step's weights as [kStepColumns, kSlabRows].
template <CodeKind Kind>
void decode_step(const Weights& weights, const std::byte* group, int64_t step, float* decoded) {
  constexpr bool kInteger = Kind == CodeKind::int4 || Kind == CodeKind::int8;
  constexpr float kMiddle = middle_code(Kind);
  const std::byte* codes = group + weights.codes_offset + step * kStepBytes<Kind>;
  const float* table = weights.table;
  const std::byte* ahead = codes + kPrefetchDistance;
  prefetch<kStepBytes<Kind>>(ahead);
  if (step == 0) prefetch_group_header(weights, group);
  for (int row = 0; row < kSlabRows; row += kLanes) {
    Floats scales = load_scales(weights.scales, group, row) * weights.global_scale;
    if constexpr (Kind == CodeKind::fp8) scales *= kE4m3Factor;
    const Floats zeros = weights.has_zeros ? to_floats(load_u8(group + weights.zeros_offset + row)) : splat(kMiddle);
    NIBBLE_UNROLL
    for (int col = 0; col < kStepColumns; ++col) {
      const Floats code = load_codes<Kind>(codes, col, row, table);
      store(decoded + col * kSlabRows + row, (kInteger ? code - zeros : code) * scales);
    }
  }
}

template <int Tokens>
void add_decoded_products(const float* decoded, const float* inputs, int64_t cols, float* products) {
  constexpr int kVectors = kFloatTileVectors<Tokens>;
  for (int row = 0; row < kSlabRows; row += kVectors * kLanes) {
    FloatTile<Tokens, kVectors> tile;
    tile.add_products(inputs, cols, kColumnMultiple, [&](int col, int vector) {
      return load<Floats>(decoded + col * kSlabRows + row + vector * kLanes);
    });
    tile.for_each([&](int token, int lane, Floats sums) {
      float* product = products + token * kSlabRows + row + lane;
      store(product, load<Floats>(product) + sums);
    });
  }
}

// A few columns at a time are decoded into the first-level cache, where all the tokens share them.
inline void multiply_packed(const Weights& weights, int64_t slab, const float* inputs, int tokens, float* products) {
  auto* decode = decode_step<CodeKind::table4>;
  if (weights.codes == CodeKind::int4) decode = decode_step<CodeKind::int4>;
  if (weights.codes == CodeKind::int8) decode = decode_step<CodeKind::int8>;
  if (weights.codes == CodeKind::fp8) decode = decode_step<CodeKind::fp8>;

  alignas(kCacheLine) float decoded[kColumnMultiple * kSlabRows];
  std::memset(products, 0, sizeof(float) * tokens * kSlabRows);
  const std::byte* group = weights.data + slab * weights.slab_bytes;
  int64_t step = 0;
  for (int64_t col = 0; col < weights.cols; col += kColumnMultiple) {
    for (int part = 0; part < kColumnMultiple; part += kStepColumns) {
      decode(weights, group, step, decoded + part * kSlabRows);
      if (++step * kStepColumns == weights.group) {
        step = 0;
        group += weights.group_bytes;
      }
    }
    for_each_tile<kFloatTileRows>(tokens, [&](int first, auto count) {
      add_decoded_products<count>(decoded, inputs + first * weights.cols + col, weights.cols,
                                  products + first * kSlabRows);
    });
  }
}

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

inline constexpr int kDenseTileRows = 4;
inline constexpr int kDenseTileTokens = kRegisters == 32 ? 6 : 3;

// Here lanes are columns, as the weights are row-major. Rows past the matrix's end repeat its last.
template <CodeKind Kind, int Tokens>
void multiply_dense_tile(const Weights& weights, int64_t first_row, const float* inputs, float* products) {
  constexpr int kBytes = code_bits(Kind) / 8;
  const int64_t cols = weights.cols;
  const std::byte* rows[kDenseTileRows];
  for (int row = 0; row < kDenseTileRows; ++row) {
    rows[row] = weights.data + smaller(first_row + row, weights.rows - 1) * cols * kBytes;
  }
  // The next tile is fetched from start to end, as its rows alone are too short for the hardware to run ahead.
  const std::byte* next = rows[0] + kDenseTileRows * cols * kBytes;
  Floats sums[Tokens][kDenseTileRows] = {};
  for (int64_t col = 0; col < cols; col += kLanes) {
    for (int line = 0; line < kDenseTileRows * kLanes * kBytes; line += kCacheLine) {
      __builtin_prefetch(next + kDenseTileRows * col * kBytes + line);
    }
    Floats row_weights[kDenseTileRows];
    NIBBLE_UNROLL
    for (int row = 0; row < kDenseTileRows; ++row) row_weights[row] = load_dense<Kind>(rows[row] + col * kBytes);
    NIBBLE_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const auto input = load<Floats>(inputs + token * cols + col);
      NIBBLE_UNROLL
      for (int row = 0; row < kDenseTileRows; ++row) {
        sums[token][row] = multiply_add(input, row_weights[row], sums[token][row]);
      }
    }
  }
  NIBBLE_UNROLL
  for (int token = 0; token < Tokens; ++token) {
    NIBBLE_UNROLL
    for (int row = 0; row < kDenseTileRows; ++row) products[token * kSlabRows + row] = sum_of_lanes(sums[token][row]);
  }
}

template <CodeKind Kind>
void multiply_dense(const Weights& weights, int64_t slab, const float* inputs, int tokens, float* products) {
  const int64_t rows = smaller<int64_t>(kSlabRows, weights.rows - slab * kSlabRows);
  for_each_tile<kDenseTileTokens>(tokens, [&](int first, auto count) {
    for (int64_t row = 0; row < rows; row += kDenseTileRows) {
      multiply_dense_tile<Kind, count>(weights, slab * kSlabRows + row, inputs + first * weights.cols,
                                       products + first * kSlabRows + row);
    }
  });
}

inline void multiply_floats(const Weights& weights, int64_t slab, const float* inputs, int tokens, float* products) {
  switch (weights.codes) {
    case CodeKind::bf16: return multiply_dense<CodeKind::bf16>(weights, slab, inputs, tokens, products);
    case CodeKind::f16: return multiply_dense<CodeKind::f16>(weights, slab, inputs, tokens, products);
    case CodeKind::f32: return multiply_dense<CodeKind::f32>(weights, slab, inputs, tokens, products);
    default: return multiply_packed(weights, slab, inputs, tokens, products);
  }
}

}  // namespace nibble::cpu::NIBBLE_ISA
