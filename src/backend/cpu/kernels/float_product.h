#pragma once

#include "backend/cpu/kernels/float_tile.h"
#include "backend/cpu/kernels/slab.h"

// Products of packed weights with float32 activations.
namespace nibble::cpu::NIBBLE_ISA {

// Tiles sum this many columns before they add to the products.
inline constexpr int kChunkColumns = kColumnMultiple;

// Walks through a slab, a step of columns at a time. With ScalesSums, for groups of whole chunks, weights come without
// their scales, which saves a third of the arithmetic for one token.
template <CodeKind Kind, bool ScalesSums>
class SlabDecoder {
 public:
  SlabDecoder(const Weights& weights, int64_t slab)
      : weights_(weights),
        table_(weights.table),
        codes_(weights.data + slab * weights.slab_bytes),
        group_end_(codes_) {}

  // Returns the next step's codes.
  NIBBLE_INLINE const std::byte* advance() {
    if (codes_ == group_end_) start_group();
    const std::byte* step = codes_;
    codes_ += kStepBytes<Kind>;
#ifdef NIBBLE_STAGES_E4M3
    if constexpr (Kind == CodeKind::fp8) return stage(step);
#endif
    const std::byte* ahead = step + kPrefetchDistance;
    prefetch<kStepBytes<Kind>>(ahead);
    return step;
  }

  NIBBLE_INLINE Floats weights_at(const std::byte* codes, int col, int row) const {
#ifdef NIBBLE_STAGES_E4M3
    if constexpr (Kind == CodeKind::fp8) return scaled(load_f16(codes + 2 * (col * kSlabRows + row)), row);
#endif
    const Floats code = load_codes<Kind>(codes, col, row, table_);
    return scaled(kInteger ? code - zeros_[row / kLanes] : code, row);
  }

  // Those of the last step's group, for each vector of rows.
  NIBBLE_INLINE const Floats* sum_scales() const { return ScalesSums ? scales_ : nullptr; }

 private:
  static constexpr bool kInteger = Kind == CodeKind::int4 || Kind == CodeKind::int8;
  static constexpr float kMiddle = middle_code(Kind);

  NIBBLE_INLINE Floats scaled(Floats codes, int row) const {
    return ScalesSums ? codes : codes * scales_[row / kLanes];
  }

  NIBBLE_INLINE void start_group() {
    prefetch_group_header(weights_, codes_);
    const float factor = weights_.global_scale * (Kind == CodeKind::fp8 ? kE4m3Factor : 1);
    for (int row = 0; row < kSlabRows; row += kLanes) {
      scales_[row / kLanes] = load_scales(weights_.scales, codes_, row) * factor;
      if constexpr (kInteger) {
        zeros_[row / kLanes] =
            weights_.has_zeros ? to_floats(load_u8(codes_ + weights_.zeros_offset + row)) : splat(kMiddle);
      }
    }
    group_end_ = codes_ + weights_.group_bytes;
    codes_ += weights_.codes_offset;
  }

#ifdef NIBBLE_STAGES_E4M3
  NIBBLE_INLINE const std::byte* stage(const std::byte* codes) {
#pragma GCC unroll 4
    for (int line = 0; line < kStepBytes<Kind>; line += kCacheLine) {
      __builtin_prefetch(codes + line + kPrefetchDistance);
      NIBBLE_UNROLL
      for (int at = line; at < line + kCacheLine; at += 2 * kLanes) stage_e4m3(codes + at, halves_ + 2 * at);
    }
    return halves_;
  }

  alignas(kCacheLine) std::byte halves_[Kind == CodeKind::fp8 ? 2 * kStepBytes<Kind> : 1] = {};
#endif
  Floats scales_[kSlabVectors] = {};
  Floats zeros_[kSlabVectors] = {};
  const Weights& weights_;
  const float* table_;
  const std::byte* codes_;
  const std::byte* group_end_;
};

// `scales` may be null.
NIBBLE_INLINE void add_chunk(Floats sums, const Floats* scales, int row, float* products) {
  const auto earlier = load<Floats>(products + row);
  store(products + row, scales == nullptr ? earlier + sums : multiply_add(sums, scales[row / kLanes], earlier));
}

template <int Tokens>
void add_decoded_products(const float* decoded, const Floats* scales, const float* inputs, int64_t stride,
                          float* products) {
  constexpr int kVectors = kFloatTileVectors<Tokens>;
  for (int row = 0; row < kSlabRows; row += kVectors * kLanes) {
    FloatTile<Tokens, kVectors> tile;
    tile.add_products(inputs, stride, kChunkColumns, [&](int col, int vector) {
      return load<Floats>(decoded + col * kSlabRows + row + vector * kLanes);
    });
    tile.for_each(
        [&](int token, int lane, Floats sums) { add_chunk(sums, scales, row + lane, products + token * kSlabRows); });
  }
}

// The same arithmetic as for many tokens, without storing the weights.
template <CodeKind Kind, bool ScalesSums>
void multiply_one_token(const Weights& weights, int64_t slab, const float* inputs, float* products) {
  constexpr int kVectors = Kind == CodeKind::fp8 ? kSlabVectors : 4;
  SlabDecoder<Kind, ScalesSums> decoder(weights, slab);
  for (const float* end = inputs + weights.cols; inputs < end;) {
    Floats sums[kSlabVectors] = {};
    for (int part = 0; part < kChunkColumns; part += kStepColumns, inputs += kStepColumns) {
      const std::byte* codes = decoder.advance();
      for (int first = 0; first < kSlabVectors; first += kVectors) {
        NIBBLE_UNROLL
        for (int col = 0; col < kStepColumns; ++col) {
          NIBBLE_UNROLL
          for (int vector = 0; vector < kVectors; ++vector) {
            Floats& sum = sums[first + vector];
            sum = multiply_add(splat(inputs[col]), decoder.weights_at(codes, col, (first + vector) * kLanes), sum);
          }
        }
      }
    }
    for (int row = 0; row < kSlabRows; row += kLanes) {
      add_chunk(sums[row / kLanes], decoder.sum_scales(), row, products);
    }
  }
}

// A few columns at a time are decoded into the first-level cache, where all the tokens share them.
template <CodeKind Kind, bool ScalesSums = false>
void multiply_decoded(const Weights& weights, int64_t slab, const InputForm& form, const std::byte* tokens_start,
                      int tokens, float* products) {
  const auto* inputs = reinterpret_cast<const float*>(tokens_start);
  const int64_t stride = form.token_bytes / int64_t{sizeof(float)};
  std::memset(products, 0, sizeof(float) * tokens * kSlabRows);
  if (tokens == 1) return multiply_one_token<Kind, ScalesSums>(weights, slab, inputs, products);

  SlabDecoder<Kind, ScalesSums> decoder(weights, slab);
  alignas(kCacheLine) float decoded[kChunkColumns * kSlabRows];
  for (const float* end = inputs + weights.cols; inputs < end; inputs += kChunkColumns) {
    for (int part = 0; part < kChunkColumns; part += kStepColumns) {
      const std::byte* codes = decoder.advance();
      for (int row = 0; row < kSlabRows; row += kLanes) {
        NIBBLE_UNROLL
        for (int col = 0; col < kStepColumns; ++col) {
          store(decoded + (part + col) * kSlabRows + row, decoder.weights_at(codes, col, row));
        }
      }
    }
    for_each_tile<kFloatTileRows>(tokens, [&](int first, auto count) {
      for (int token = first; token < first + count; ++token) {
        const auto* ahead = reinterpret_cast<const std::byte*>(inputs + token * stride + kChunkColumns);
        prefetch<kChunkColumns * sizeof(float)>(ahead);
      }
      add_decoded_products<count>(decoded, decoder.sum_scales(), inputs + first * stride, stride,
                                  products + first * kSlabRows);
    });
  }
}

}  // namespace nibble::cpu::NIBBLE_ISA
