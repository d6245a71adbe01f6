#pragma once

#include "backend/cpu/kernels/outliers.h"

// Products of int4, int8 and fp4 weights with int8 activations. Sums within a block are exact.
namespace nibble::cpu::NIBBLE_ISA {

inline constexpr int kMaxBlock = 128;

// Twice an fp4 value is a whole number, and this makes it unsigned.
inline constexpr int kFp4ZeroPoint = 12;
inline constexpr uint8_t kFp4Codes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Of one token's values and headers.
inline int64_t block_bytes(const InputForm& form) {
  return form.cols + form.cols / form.block * int64_t{sizeof(BlockHeader)};
}

inline int64_t outlier_offset(const InputForm& form, int token, int tile_tokens) {
  return tile_tokens * block_bytes(form) + token * int64_t{sizeof(Outlier)} * form.outliers;
}

inline InputForm integer_form(const Weights& weights) {
  int block = kMaxBlock;
  while (weights.group % block != 0) block /= 2;
  int zero_point = weights.codes == CodeKind::int4  ? 8
                   : weights.codes == CodeKind::fp4 ? kFp4ZeroPoint
                                                    : 128 - kWideShift;
  // Stored zero points differ from row to row, so the product multiplies by them.
  if (weights.has_zeros) zero_point = 1;
  InputForm form = {.type = InputType::int8, .cols = weights.cols, .block = block, .zero_point = zero_point};
  form.outliers = static_cast<int>(weights.cols / 64) + 2;
  form.token_bytes = block_bytes(form) + form.outliers * int64_t{sizeof(Outlier)};
  return form;
}

// Writes a block's values, with `stride` bytes from each step to the next.
NIBBLE_INLINE BlockHeader quantize_block(const float* values, const InputForm& form, OutlierList& outliers,
                                         std::byte* steps, int stride) {
  float size = largest_size(values, form.block);
  alignas(kCacheLine) float others[kMaxBlock];
  if (size > outliers.threshold()) {
    outliers.take(values, form.block, others);
    values = others;
    size = largest_size(values, form.block);
  }
  const float factor = size > 1e-30F ? form.largest / size : 0;
  Words sums{};
  for (int col = 0; col < form.block; col += kLanes) {
    const Ints rounded = round_to_ints(load<Floats>(values + col) * factor);
    sums += bits_as<Words>(rounded);
    store_i8(steps + col / kStepColumns * stride + col % kStepColumns, rounded);
  }
  return {size / form.largest, static_cast<int32_t>(-form.zero_point * sum_of_lanes(sums))};
}

inline void quantize(const float* values, const InputForm& form, std::byte* tile, int token, int tile_tokens) {
  OutlierList outliers(values, form, tile + outlier_offset(form, token, tile_tokens));
  for (const float* end = values + form.cols; values < end; values += form.block) {
    std::byte* steps = tile + tile_tokens * sizeof(BlockHeader) + token * kStepColumns;
    store(tile + token * sizeof(BlockHeader),
          quantize_block(values, form, outliers, steps, tile_tokens * kStepColumns));
    tile += tile_tokens * (sizeof(BlockHeader) + form.block);
  }
}

NIBBLE_INLINE void load_integer_scales(const Weights& weights, const std::byte* group, float* scales) {
  const float factor = weights.global_scale * (weights.codes == CodeKind::fp4 ? 0.5F : 1.0F);
  for (int row = 0; row < kSlabRows; row += kLanes) {
    store(scales + row, load_scales(weights.scales, group, row) * factor);
  }
}

inline constexpr int kQuads = std::tuple_size_v<Quads>;

template <CodeKind Kind>
NIBBLE_INLINE Quads load_quads(const std::byte* codes, int first_quad, int row) {
  Quads quads;
  NIBBLE_UNROLL
  for (int index = 0; index < kQuads; ++index) {
    const int quad = first_quad + index;
    if constexpr (Kind == CodeKind::int8) {
      quads[index] = present_wide(load_words(codes, quad, row));
    } else {
      quads[index] = load_words(codes, quad / 2, row) >> (quad % 2 * 4) & 0x0F0F0F0F;
      if constexpr (Kind == CodeKind::fp4) quads[index] = look_up_bytes(kFp4Codes, quads[index]);
    }
  }
  return quads;
}

NIBBLE_INLINE Quads splat_quads(const std::byte* values) {
  Quads quads;
  NIBBLE_UNROLL
  for (int quad = 0; quad < kQuads; ++quad) quads[quad] = bits_as<Words>(splat(load<int32_t>(values + 4 * quad)));
  return quads;
}

// One block's integer sums for some rows of a slab, held in registers.
template <CodeKind Kind, int Tokens>
struct IntegerTile {
  static constexpr int kVectors = kRegisters == 32 ? (Tokens <= 6 ? 4 : 2) : (Tokens == 1 ? 4 : Tokens <= 4 ? 2 : 1);

  Ints sums[Tokens][kVectors];

  NIBBLE_INLINE void start(const std::byte* headers, const std::byte* zeros) {
    NIBBLE_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const Ints offset = splat(load<int32_t>(headers + token * sizeof(BlockHeader) + offsetof(BlockHeader, offset)));
      NIBBLE_UNROLL
      for (Ints& sum : sums[token]) sum = offset;
    }
    if (Kind == CodeKind::fp4 || zeros == nullptr) return;
    NIBBLE_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const Ints zero = load_u8(zeros + vector * kLanes) - (Kind == CodeKind::int8 ? kWideShift : 0);
      NIBBLE_UNROLL
      for (int token = 0; token < Tokens; ++token) sums[token][vector] *= zero;
    }
  }

  NIBBLE_INLINE void add_quads(const std::byte* codes, int quad, int row, const std::byte* values) {
    const auto input = [&](int token) { return splat_quads(values + 4 * quad + token * kStepColumns); };
    const auto weight = [&](int vector) { return load_quads<Kind>(codes, quad, row + vector * kLanes); };
    for_each_pair<Tokens, kVectors>(
        input, weight, [&](int token, int vector, const Quads& inputs, const Quads& weights) {
          Ints& sum = sums[token][vector];
          sum = Kind == CodeKind::int8 ? dot_wide(sum, weights, inputs) : dot_small(sum, weights, inputs);
        });
  }

  NIBBLE_INLINE void finish(const std::byte* headers, const float* scales, float* products) const {
    NIBBLE_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      const auto input_scale = load<float>(headers + token * sizeof(BlockHeader));
      NIBBLE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        float* product = products + token * kSlabRows + vector * kLanes;
        const Floats scale = load<Floats>(scales + vector * kLanes) * input_scale;
        store(product, multiply_add(to_floats(sums[token][vector]), scale, load<Floats>(product)));
      }
    }
  }
};

template <CodeKind Kind, int Tokens>
[[gnu::flatten]] void multiply_tile(const Weights& weights, int64_t slab, const std::byte* inputs, int block,
                                    float* products) {
  using Tile = IntegerTile<Kind, Tokens>;
  const int steps = block / kStepColumns;
  const std::byte* group = weights.data + slab * weights.slab_bytes;
  for (const std::byte* end = group + weights.slab_bytes; group < end; group += weights.group_bytes) {
    prefetch_group_header(weights, group);
    alignas(kCacheLine) float scales[kSlabRows];
    load_integer_scales(weights, group, scales);
    const std::byte* codes = group + weights.codes_offset;
    for (; codes < group + weights.group_bytes; codes += steps * kStepBytes<Kind>) {
      const std::byte* values = inputs + Tokens * sizeof(BlockHeader);
      const std::byte* ahead = codes + kPrefetchDistance;
      for (int row = 0; row < kSlabRows; row += Tile::kVectors * kLanes) {
        Tile tile;
        tile.start(inputs, weights.has_zeros ? group + weights.zeros_offset + row : nullptr);
        int step = 0;
        do {
          prefetch<kStepBytes<Kind> * Tile::kVectors / kSlabVectors>(ahead);
          NIBBLE_UNROLL
          for (int quad = 0; quad < kStepColumns / 4; quad += kQuads) {
            tile.add_quads(codes + step * kStepBytes<Kind>, quad, row, values + step * Tokens * kStepColumns);
          }
        } while (++step < steps);
        // Otherwise the compiler keeps copies of the products, and spills them.
        asm volatile("" ::: "memory");
        tile.finish(inputs, scales + row, products + row);
      }
      inputs = values + Tokens * block;
    }
  }
}

inline void multiply_quantized(const Weights& weights, int64_t slab, const InputForm& form, const std::byte* tiles,
                               int tokens, float* products) {
  std::memset(products, 0, sizeof(float) * tokens * kSlabRows);
  for (int first = 0; first < tokens; first += kTileTokens) {
    with_constant<kTileTokens>(tokens - first, [&](auto count) {
      auto* multiply = multiply_tile<CodeKind::int4, count>;
      if (weights.codes == CodeKind::int8) multiply = multiply_tile<CodeKind::int8, count>;
      if (weights.codes == CodeKind::fp4) multiply = multiply_tile<CodeKind::fp4, count>;
      const std::byte* tile = tiles + first * form.token_bytes;
      multiply(weights, slab, tile, form.block, products + first * kSlabRows);
      const std::byte* lists = tile + outlier_offset(form, 0, count);
      for (int token = 0; token < count; ++token) {
        add_outliers(weights, slab, lists + token * sizeof(Outlier) * form.outliers,
                     products + (first + token) * kSlabRows);
      }
    });
  }
}

}  // namespace nibble::cpu::NIBBLE_ISA
