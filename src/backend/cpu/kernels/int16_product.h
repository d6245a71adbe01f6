#pragma once

#include <utility>

#include "backend/cpu/kernels/dense_product.h"

// Products of dense weights with many tokens, in int16, which multiplies twice as fast as float32.
//
// Each row of either side is scaled to a length of kInt16Length. So no value overflows 16 bits, and by Cauchy-Schwarz
// no sum overflows 32. Rows of a few thousand columns lose less this way than they would in bf16.
//
// A word holds columns c and c + kLanes of a run of 2 * kLanes, so that packing needs no shuffle. A narrowed slab is
// its scales and then panels of [words, kPanelRows].
namespace nibble::cpu::NIBBLE_ISA {

inline constexpr float kInt16Length = 32760;
// With fewer, narrowing the weights costs more than it saves.
inline constexpr int kMinInt16Tokens = 32;
inline constexpr int kPanelVectors = kRegisters / 8;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
inline constexpr int kPanelTokens = 6;

// One row, on its way to int16.
template <CodeKind Kind>
class Int16Row {
 public:
  Int16Row() = default;
  Int16Row(const std::byte* values, int64_t cols) : values_(values) {
    Floats squares[2] = {};
    for (int64_t col = 0; col < cols; col += 2 * kLanes) {
      for (const int half : {0, 1}) {
        const Floats value = at(col + half * kLanes);
        squares[half] = multiply_add(value, value, squares[half]);
      }
    }
    scale_ = __builtin_sqrtf(sum_of_lanes(squares[0] + squares[1])) / kInt16Length;
    factor_ = scale_ > 0 ? 1 / scale_ : 0;
  }

  float scale() const { return scale_; }

  NIBBLE_INLINE Ints words(int64_t first) const {
    const Ints low = round_to_ints(at(2 * first) * factor_);
    const Ints high = round_to_ints(at(2 * first + kLanes) * factor_);
    return (low & 0xFFFF) | bits_as<Ints>(bits_as<Words>(high) << 16);
  }

 private:
  NIBBLE_INLINE Floats at(int64_t col) const { return load_dense<Kind>(values_ + col * (code_bits(Kind) / 8)); }

  const std::byte* values_ = nullptr;
  float scale_ = 0;
  float factor_ = 0;
};

inline void narrow_to_int16(const float* values, int64_t cols, std::byte* to) {
  const Int16Row<CodeKind::f32> row(reinterpret_cast<const std::byte*>(values), cols);
  for (int64_t word = 0; word < cols / 2; word += kLanes) store(to + 4 * word, row.words(word));
  store(to + 2 * cols, row.scale());
}

// Swaps ever smaller blocks across the diagonal.
template <int Block = kLanes / 2, int... Lane>
NIBBLE_INLINE void transpose(Ints (&square)[kLanes], std::integer_sequence<int, Lane...> lanes) {
  NIBBLE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & Block) != 0) continue;
    const Ints a = square[row];
    const Ints b = square[row + Block];
    square[row] = __builtin_shufflevector(a, b, ((Lane & Block) == 0 ? Lane : kLanes + Lane - Block)...);
    square[row + Block] = __builtin_shufflevector(a, b, ((Lane & Block) == 0 ? Lane + Block : kLanes + Lane)...);
  }
  if constexpr (Block > 1) transpose<Block / 2>(square, lanes);
}

// Rows past the matrix's end repeat its last.
template <CodeKind Kind>
void narrow_slab_of(const Weights& weights, int64_t slab, std::byte* narrowed) {
  const int64_t words = weights.cols / 2;
  for (int first = 0; first < kSlabRows; first += kLanes) {
    Int16Row<Kind> rows[kLanes];
    for (int row = 0; row < kLanes; ++row) {
      const int64_t index = smaller(slab * kSlabRows + first + row, weights.rows - 1);
      rows[row] = {weights.data + index * (weights.slab_bytes / kSlabRows), weights.cols};
      store(narrowed + 4 * (first + row), rows[row].scale());
    }
    std::byte* panel = narrowed + 4 * (kSlabRows + first / kPanelRows * kPanelRows * words + first % kPanelRows);
    for (int64_t word = 0; word < words; word += kLanes) {
      Ints square[kLanes];
      NIBBLE_UNROLL
      for (int row = 0; row < kLanes; ++row) square[row] = rows[row].words(word);
      transpose(square, std::make_integer_sequence<int, kLanes>());
      NIBBLE_UNROLL
      for (int at = 0; at < kLanes; ++at) store(panel + 4 * kPanelRows * (word + at), square[at]);
    }
  }
}

inline void narrow_slab(const Weights& weights, int64_t slab, std::byte* narrowed) {
  auto* narrow = narrow_slab_of<CodeKind::f32>;
  if (weights.codes == CodeKind::bf16) narrow = narrow_slab_of<CodeKind::bf16>;
  if (weights.codes == CodeKind::f16) narrow = narrow_slab_of<CodeKind::f16>;
  narrow(weights, slab, narrowed);
}

template <int Tokens>
[[gnu::flatten, gnu::noinline]] void multiply_panel(const std::byte* panel, const std::byte* scales,
                                                    const InputForm& form, const std::byte* inputs, float* products) {
  Ints sums[Tokens][kPanelVectors] = {};
  const int64_t stride = form.token_bytes;
#pragma GCC unroll 4
  for (const std::byte* end = inputs + 2 * form.cols; inputs < end; inputs += 4, panel += 4 * kPanelRows) {
    const auto input = [&](int token) { return splat(load<int32_t>(inputs + token * stride)); };
    const auto weight = [&](int vector) { return load<Ints>(panel + vector * sizeof(Ints)); };
    for_each_pair<Tokens, kPanelVectors>(input, weight, [&](int token, int vector, Ints pair, Ints weights) {
      sums[token][vector] = dot_int16(sums[token][vector], pair, weights);
    });
  }
  NIBBLE_UNROLL
  for (int token = 0; token < Tokens; ++token) {
    NIBBLE_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const Floats scale = load<Floats>(scales + vector * sizeof(Floats)) * load<float>(inputs + token * stride);
      store(products + token * kSlabRows + vector * kLanes, to_floats(sums[token][vector]) * scale);
    }
  }
}

inline void multiply_int16(const Weights& narrowed, int64_t /*slab*/, const InputForm& form, const std::byte* inputs,
                           int tokens, float* products) {
  for (int row = 0; row < kSlabRows; row += kPanelRows) {
    const std::byte* panel = narrowed.data + 4 * kSlabRows + 2 * form.cols * row;
    for_each_tile<kPanelTokens>(tokens, [&](int first, auto count) {
      multiply_panel<count>(panel, narrowed.data + 4 * row, form, inputs + first * form.token_bytes,
                            products + first * kSlabRows + row);
    });
  }
}

}  // namespace nibble::cpu::NIBBLE_ISA
