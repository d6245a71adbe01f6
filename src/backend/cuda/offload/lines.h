#pragma once

#include "backend/cuda/offload/host_product.h"

// A unit's codes are read a line at a time: the same 16 bytes of the four lanes that share two rows. Each word of a
// line has a few codes, its fields, and one field of all the words is a vector of weights.
namespace nibble::cuda {

inline constexpr int kLineWords = 16;

template <CodeKind kCodes>
struct Lines {
  static constexpr int kBits = code_bits(kCodes);
  static constexpr int kChunks = unit_code_bytes(kCodes) / (kWarpLanes * kChunkBytes);
  // Whether a word has codes of both rows. Otherwise the words take turns.
  static constexpr bool kBothRows = kBits <= 8;
  static constexpr int kFields = kColumnMultiple / kChunks / kLineWords;  // for one row

  // Of the first row, unless the word has only the second.
  static constexpr FragmentPlace place(int chunk, int field, int word) {
    const int own = chunk * 4 + word % 4;
    const int within = own % words_per_step(kCodes);
    const int reg = kBits == 4 ? field / 2 * 2 : kBits == 8 ? within * 2 : kBits == 16 ? within : within / 2;
    return {own / words_per_step(kCodes), word / 4, reg, kBits == 32 ? within % 2 : field % 2};
  }

  static constexpr std::array<uint8_t, kColumnMultiple> columns() {
    std::array<uint8_t, kColumnMultiple> all{};
    for (int at = 0; at < kColumnMultiple; ++at) {
      all[at] = place(at / kLineWords / kFields, at / kLineWords % kFields, at % kLineWords).col();
    }
    return all;
  }

  // The inverse. Where the words take turns, a column comes once for each row.
  static constexpr auto places() {
    std::array<std::array<uint8_t, kBothRows ? 1 : 2>, unit_cols(kCodes)> all{};
    std::array<int, unit_cols(kCodes)> found{};
    for (uint8_t at = 0; const int col : columns()) all[col][found[col]++] = at++;
    return all;
  }
};

template <class Body>
auto with_codes(CodeKind codes, const Body& body) {
  using enum CodeKind;
  switch (codes) {
    case int4: return body.template operator()<int4>();
    case int8: return body.template operator()<int8>();
    case fp4: return body.template operator()<fp4>();
    case table4: return body.template operator()<table4>();
    case fp8: return body.template operator()<fp8>();
    case bf16: return body.template operator()<bf16>();
    case f16: return body.template operator()<f16>();
    case f32: break;
  }
  return body.template operator()<f32>();
}

TileKernels tile_kernels_portable();
TileKernels tile_kernels_avx2();
TileKernels tile_kernels_avx512();

}  // namespace nibble::cuda
