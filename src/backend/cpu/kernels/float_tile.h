#pragma once

#include "backend/cpu/kernels/simd.h"

namespace nibble::cpu::NIBBLE_ISA {

inline constexpr int kFloatTileRows = 6;

// The vectors across a tile: as many as fit in the registers, but at most 64 lanes.
template <int Rows>
inline constexpr int kFloatTileVectors = kLanes == 16 ? 4 : kRegisters / (Rows <= 2 ? 4 : 8);

// Sums of products, held in registers. Each row's arithmetic is the same whatever the shape of the tile.
template <int Rows, int Vectors>
struct FloatTile {
  Floats sums[Rows][Vectors] = {};

  // sums[row][vector] += left[row * stride + k] * right(k, vector), for each k below `depth`
  template <class Right>
  NIBBLE_INLINE void add_products(const float* left, int64_t stride, int depth, const Right& right) {
    for (int k = 0; k < depth; ++k) {
      Floats rights[Vectors];
      NIBBLE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) rights[vector] = right(k, vector);
      NIBBLE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Floats factor = splat(left[row * stride + k]);
        NIBBLE_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          sums[row][vector] = multiply_add(factor, rights[vector], sums[row][vector]);
        }
      }
    }
  }

  // Calls visit(row, first lane, sums) for each vector.
  template <class Visit>
  NIBBLE_INLINE void for_each(const Visit& visit) const {
    NIBBLE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      NIBBLE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) visit(row, vector * kLanes, sums[row][vector]);
    }
  }
};

// Cuts `count` rows into tiles of nearly equal height, and calls body(first row, height as a constant) for each.
template <int Most, class Body>
NIBBLE_INLINE void for_each_tile(int count, const Body& body) {
  for (int first = 0, tiles = (count + Most - 1) / Most; tiles > 0; --tiles) {
    const int height = (count - first + tiles - 1) / tiles;
    with_constant<Most>(height, [&](auto rows) { body(first, rows); });
    first += height;
  }
}

}  // namespace nibble::cpu::NIBBLE_ISA
