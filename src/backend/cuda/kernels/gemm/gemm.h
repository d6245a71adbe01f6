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

// Only these are worth the time that they take to compile.
constexpr bool has_96_row_tiles(CodeKind codes) { return codes == CodeKind::int4; }

struct GemmArgs {
  TensorMap input_map;
  bool input_by_map = false;
  Product product;
  // Jobs are cut into strips of kGemmItemTiles tiles, half of them from each matrix of a pair.
  JobBlocks first_strip{};
  // With more than one split of the columns, split s writes its sums s * product.rows rows further down the output.
  int splits = 1;
  // So many tiles of rows meet every strip before the next do, which keeps them in the L2 cache meanwhile.
  int band_tiles = 0;
  // Stream-K, where whole items would leave many multiprocessors idle in the last wave. A team has a block for each
  // tile of rows. The teams share the units of the last strips evenly, so one may begin a strip and hand its sums to
  // the next.
  int teams = 0;
  PartialSums handed;
  bool weights_read_once = false;
  GemmRing ring;
};

// `tile_rows` is 16, 32 or 64; 128 for wgmma or bf16 weights; or 96 for wgmma.
void launch_gemm_mma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape);
void launch_gemm_wgmma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape);
// For a quantized input, in the highest tiles.
void launch_gemm_8bit(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape);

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
