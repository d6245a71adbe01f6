#pragma once

#include <algorithm>

#include "backend/cuda/kernels/tensor_map.h"
#include "backend/cuda/layout.h"

// The sizes of the GEMM's ring of stages in shared memory. Plain C++, so that they are tested without a GPU.
namespace nibble::cuda {

inline constexpr int kGemmConsumerWarps = 8;
inline constexpr int kGemmItemTiles = 2 * kGemmConsumerWarps;
inline constexpr int kMaxGemmStages = 4;

// What a stage holds of each row of the input, and of each tile of weights.
struct StageContents {
  int row_bytes = 0;
  int unit_bytes = 0;
};

struct GemmRing {
  int alignment = 0;
  int weights_at = 0;  // in a stage, after the input
  int stage_bytes = 0;
  int stages = 0;

  GemmRing() = default;
  constexpr GemmRing(bool wgmma, StageContents contents, int tile_rows, int shared_bytes)
      : alignment(wgmma ? kPanelAlignment : kPanelRowBytes),
        weights_at(tile_rows * contents.row_bytes),
        stage_bytes(align_up(weights_at + kGemmItemTiles * contents.unit_bytes, alignment)),
        stages(std::min((shared_bytes - spare_bytes()) / stage_bytes, kMaxGemmStages)) {}

  // Room to align the ring, and its barriers.
  constexpr int spare_bytes() const { return alignment + 2 * 8 * kMaxGemmStages; }
  constexpr int bytes() const { return stages * stage_bytes + spare_bytes(); }
};

// The tile that suits so many rows, or a lower one if that would leave no second stage to load meanwhile.
constexpr int fit_tile_rows(bool wgmma, StageContents contents, int rows, int shared_bytes) {
  const auto stages = [&](int tile_rows) {
    return std::min(GemmRing(wgmma, contents, tile_rows, shared_bytes).stages, 2);
  };
  int tile_rows = 16;
  while (tile_rows < rows && stages(2 * tile_rows) == stages(tile_rows)) tile_rows *= 2;
  return tile_rows;
}

}  // namespace nibble::cuda
