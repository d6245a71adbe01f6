#pragma once

#include "backend/cuda/kernels/gemm/products.h"

// The product for many rows. An item of work is 16 tiles of weights times one tile of the input's rows, over all or
// some of the columns. Each block loops over items. Four of its warps copy stages of one unit's width into a ring in
// shared memory; the other eight each decode two tiles of weights, in registers, and multiply.
namespace nibble::cuda {

inline constexpr int kGemmConsumerWarps = 8;
inline constexpr int kGemmProducerWarps = 4;
inline constexpr int kGemmThreads = (kGemmConsumerWarps + kGemmProducerWarps) * kWarpLanes;
inline constexpr int kGemmItemTiles = 2 * kGemmConsumerWarps;
inline constexpr int kMaxGemmStages = 4;
// The input is staged in panels of 64 columns, whose rows are swizzled in groups of 8.
inline constexpr int kPanelCols = 64;
inline constexpr int kPanelRowBytes = 2 * kPanelCols;
inline constexpr int kPanelAlignment = 8 * kPanelRowBytes;
// Room to align the ring, and its barriers.
inline constexpr int kGemmSpareBytes = kPanelAlignment + 2 * 8 * kMaxGemmStages;

// Blocks of short tiles are small enough to share a multiprocessor.
constexpr int wgmma_resident_blocks(int tile_rows) { return tile_rows <= 32 ? 2 : 1; }

// A CUtensorMap, which tells Hopper's copy engine how to fetch and swizzle a panel.
struct alignas(64) TensorMap {
  std::array<uint64_t, 16> opaque{};
};

struct GemmArgs {
  TensorMap input_map;
  bool input_by_map = false;
  Product product;
  // Jobs are cut into strips of kGemmItemTiles tiles, half of them from each matrix of a pair.
  JobBlocks first_strip{};
  // With more than one split of the columns, split s writes its sums s * product.rows rows further down the output.
  int splits = 1;
  bool weights_read_once = false;
  int stages = 0;
  int stage_bytes = 0;
  int weights_at = 0;  // in a stage, after the input
};

// `tile_rows` is 16 or 64, or for wgmma also 32 or 128.
void launch_gemm_mma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape);
void launch_gemm_wgmma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape);

// Adds up the splits of `sums` and hands them to the output. If `value_col` is not 0, the sums are gates, and their
// values start there.
struct SplitSums {
  Rows sums;
  int splits = 0;
  int rows = 0;
  int cols = 0;
  int value_col = 0;
  ProductOutput output;
};

void add_splits(Launcher& launcher, const SplitSums& args);

}  // namespace nibble::cuda
