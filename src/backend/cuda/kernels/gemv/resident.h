#pragma once

#include <algorithm>

#include "backend/cuda/kernels/gemm/formats.h"
#include "backend/cuda/kernels/gemm/products.h"

// The product of one row with so few weights that they all wait in shared memory for it. Its time is then the number
// of instructions between the input's arrival and the result, so all that can be is worked out before.
//
// A block has the same tiles of one or more matrices, its terms: a gate and its value, or a token's experts. Each
// warp has a run of units from one of those tiles.
namespace nibble::cuda {

inline constexpr int kMaxResidentWarps = 16;
inline constexpr int kMaxResidentThreads = kMaxResidentWarps * kWarpLanes;

struct ResidentPlan {
  // Shared memory holds each warp's sums, a barrier for each unit, the inputs in bf16, and the units.
  static constexpr int kBarriersAt = kMaxResidentWarps * kTileRows * 4;

  MatrixView matrix;  // gives the layout and the columns of them all
  int tiles = 0;
  int terms = 0;
  int tile_warps = 0;  // for each term
  int warp_units = 0;
  int inputs_at = 0;
  int units_at = 0;

  // The terms have one input, or one each.
  ResidentPlan(const MatrixView& like, int tile_count, int term_count, int inputs)
      : matrix(like), tiles(tile_count), terms(term_count) {
    const int units = matrix.units_per_tile();
    warp_units = divide_up(units, std::max(kMaxResidentWarps / (tiles * terms), 1));
    tile_warps = divide_up(units, warp_units);
    inputs_at = align_up(kBarriersAt + warps() * warp_units * 8, 128);
    units_at = inputs_at + inputs * matrix.cols * 2;
  }

  constexpr int warps() const { return terms * tiles * tile_warps; }
  int64_t bytes() const { return units_at + int64_t{warps()} * warp_units * matrix.layout.bytes; }
  LaunchShape shape(dim3 blocks) const { return {blocks, warps() * kWarpLanes, static_cast<int>(bytes())}; }

  bool fits(int shared_bytes) const {
    constexpr int kStaticBytes = 1024;
    return is_common(matrix.layout) && matrix.column_order == nullptr && matrix.inputs % 8 == 0 &&
           warps() <= kMaxResidentWarps && bytes() + kStaticBytes <= shared_bytes;
  }
};

// False if the product is not of that kind. `input_settled` is as for the streaming gemv.
//
// These are over sooner than the next kernel could fetch its weights, so they let it start at once. Only a pair first
// waits for its input, and so settles it for a router.
bool multiply_resident(Launcher& launcher, const Product& product, bool input_settled);

}  // namespace nibble::cuda
