#pragma once

#include "backend/cuda/kernels/gemm/gemm_ring.h"
#include "backend/cuda/kernels/gemm/products.h"

// The product for many rows. An item of work is 16 tiles of weights times one tile of the input's rows, over all or
// some of the columns. Each block loops over items. Four of its warps copy stages of one unit's width into a ring in
// shared memory; the other eight each decode two tiles of weights, in registers, and multiply.
namespace nibble::cuda {

inline constexpr int kGemmProducerWarps = 4;
inline constexpr int kGemmThreads = (kGemmConsumerWarps + kGemmProducerWarps) * kWarpLanes;

// Blocks of short tiles are small enough to share a multiprocessor.
constexpr int wgmma_resident_blocks(int tile_rows) { return tile_rows <= 32 ? 2 : 1; }

struct GemmArgs {
  TensorMap input_map;
  bool input_by_map = false;
  Product product;
  // Jobs are cut into strips of kGemmItemTiles tiles, half of them from each matrix of a pair.
  JobBlocks first_strip{};
  // With more than one split of the columns, split s writes its sums s * product.rows rows further down the output.
  int splits = 1;
  // Stream-K, where whole items would leave many multiprocessors idle in the last wave. A team has a block for each
  // tile of rows. The teams share the units of the last strips evenly, so one may begin a strip and hand its sums to
  // the next.
  int teams = 0;
  PartialSums handed;
  bool weights_read_once = false;
  GemmRing ring;
};

// `tile_rows` is 16, 32 or 64, or for wgmma also 128.
void launch_gemm_mma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape);
void launch_gemm_wgmma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape);
// For a quantized input, in tiles of 128.
void launch_gemm_8bit(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape);

}  // namespace nibble::cuda
