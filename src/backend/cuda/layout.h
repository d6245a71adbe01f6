#pragma once

#include <cstdint>

#include "plan/program/device_costs.h"
#include "quant/encoding.h"

// Where weights, keys and values lie in a GPU's memory. Plain C++, shared by the kernels and the memory plan.
//
// A matrix is cut into tiles of 16 rows, and a tile into units of 128 columns (64 if it is dense), which follow one
// another in memory. A unit is its codes, then scales[group][row], then zeros[group][row]. The codes are in the order
// of the tensor cores' A operand: 16 bytes that a lane loads hold all that it needs for some steps of 16 columns.
namespace nibble::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr int kTileRows = 16;
inline constexpr int kStepCols = 16;
inline constexpr int kColumnMultiple = 128;
inline constexpr int kChunkBytes = 16;  // the widest load
inline constexpr int kAllocationAlignment = 256;

// Unlike those of base/numbers.h, these keep to 32 bits, which a GPU divides far faster.
template <class T>
constexpr T divide_up(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T align_up(T value, T multiple) {
  return divide_up(value, multiple) * multiple;
}

constexpr int unit_cols(CodeKind codes) { return code_bits(codes) <= 8 ? 128 : 64; }
constexpr int unit_code_bytes(CodeKind codes) { return kTileRows * unit_cols(codes) * code_bits(codes) / 8; }

struct UnitLayout {
  CodeKind codes = CodeKind::bf16;
  // A scale that spans its row is not in the units: it is applied once, to the sum.
  ScaleKind scales = ScaleKind::none;
  bool has_zeros = false;
  uint8_t groups = 1;
  uint16_t zeros_at = 0;
  uint16_t bytes = 0;

  bool operator==(const UnitLayout&) const = default;
};

constexpr bool has_row_scales(const Encoding& encoding) {
  return encoding.scales != ScaleKind::none && encoding.group == kOneGroupPerRow;
}

constexpr UnitLayout unit_layout(const Encoding& encoding) {
  const bool grouped = encoding.scales != ScaleKind::none && encoding.group != kOneGroupPerRow;
  const int groups = grouped ? unit_cols(encoding.codes) / encoding.group : 1;
  const ScaleKind scales = grouped ? encoding.scales : ScaleKind::none;
  const int zeros_at = unit_code_bytes(encoding.codes) + groups * kTileRows * scale_bytes(scales);
  return {.codes = encoding.codes,
          .scales = scales,
          .has_zeros = encoding.has_zeros,
          .groups = static_cast<uint8_t>(groups),
          .zeros_at = static_cast<uint16_t>(zeros_at),
          .bytes = static_cast<uint16_t>(zeros_at + (encoding.has_zeros ? groups * kTileRows : 0))};
}

constexpr int64_t tile_bytes(const Encoding& encoding) {
  return encoding.cols / unit_cols(encoding.codes) * unit_layout(encoding).bytes;
}

// The units, which the float32 row scales follow if there are any.
constexpr int64_t all_unit_bytes(const Encoding& encoding) {
  return divide_up<int64_t>(encoding.rows, kTileRows) * tile_bytes(encoding);
}

// In each step a lane holds four registers of two columns each. Rows 2i and 2i + 1 play the operand's rows i and i + 8,
// so that a lane's two results for a token are neighbours in the output.
struct FragmentPlace {
  int step = 0;
  int lane = 0;
  int reg = 0;
  int half = 0;

  constexpr int row() const { return lane / 4 * 2 + reg % 2; }
  constexpr int col() const { return step * kStepCols + reg / 2 * 8 + lane % 4 * 2 + half; }
};

constexpr FragmentPlace fragment_place(int row, int col) {
  return {
      .step = col / kStepCols, .lane = row / 2 * 4 + col % 8 / 2, .reg = row % 2 + col / 8 % 2 * 2, .half = col % 2};
}

constexpr int words_per_step(CodeKind codes) { return code_bits(codes) / 4; }

// The byte in a unit at which a lane's nth word of codes starts.
constexpr int word_offset(int lane, int word) { return (word / 4 * kWarpLanes + lane) * kChunkBytes + word % 4 * 4; }

// Which of its lane's words holds a code.
constexpr int code_word(CodeKind codes, const FragmentPlace& place) {
  return place.step * words_per_step(codes) + (place.reg * 2 + place.half) * code_bits(codes) / 32;
}

// A code, moved to its bits of that word. A shift and a mask turn three of the four E2M1 pairs into bf16 bit patterns.
constexpr uint32_t place_code(CodeKind codes, const FragmentPlace& place, uint32_t code) {
  const int bits = code_bits(codes);
  if (bits == 32) return code;
  if (codes != CodeKind::fp4) return code << (place.reg * bits % 16 + 16 * place.half);
  const uint32_t spread =
      place.reg < 3 ? ((code & 8) << 12 | (code & 7) << 6) >> (3 * place.reg) : (code & 12) << 11 | (code & 3) << 10;
  return spread << (16 * place.half);
}

// The inverse of place_code, for a word or a vector of them.
template <class Word>
constexpr Word extract_code(CodeKind codes, const FragmentPlace& place, Word word) {
  const int bits = code_bits(codes);
  if (bits == 32) return word;
  const Word half = word >> (16 * place.half);
  if (codes != CodeKind::fp4) return half >> (place.reg * bits % 16) & ((1U << bits) - 1);
  if (place.reg == 3) return (half >> 11 & 12) | (half >> 10 & 3);
  const Word spread = half << (3 * place.reg);
  return (spread >> 12 & 8) | (spread >> 6 & 7);
}

// Elements from one row of a buffer to the next: rows start on a chunk.
constexpr int row_stride(int width) { return align_up(width, 8); }

// A page is [kv head][key, value][slot][head_stride] elements, and a latent one has only keys. The padding of a written
// slot is zero.
constexpr int head_stride(int head_dim) { return align_up(head_dim, 16); }
constexpr int64_t page_elements(const KvCache& cache) {
  return int64_t{cache.rows_for_a_token()} * kPageTokens * head_stride(cache.head_dim);
}

}  // namespace nibble::cuda
