#pragma once

#include "backend/cuda/kernels/gemm/products.h"

// The product for tiles of a few rows whose input streams with the weights, so that it takes no room and no time to
// stage. It serves grouped experts and small matrices.
//
// A warp works alone on two runs of tiles, its sides: a pair's gates and values, or else the two halves of a matrix.
// If that would make too few warps, a block's warps share the runs and split their columns.
namespace nibble::cuda {

inline constexpr int kWarpSlots = 2;

// The padding puts the input's rows in different banks.
constexpr int slot_row_bytes(CodeKind codes) { return unit_cols(codes) * 2 + kChunkBytes; }

struct ByWarpArgs {
  Product product;
  JobBlocks first_block{};  // for each tile of rows
  int run_tiles = 1;
  bool splits = false;
  int slot_bytes = 0;  // a unit of each side, and then the input's rows for them
  bool routing_settled = false;
};

bool suits_by_warp(const Matrices& matrices);
// Over the GEMM, for a product that is not routed. `readable` says that its input would not have to be staged.
bool gains_by_warp(const Product& product, bool readable);

// The input is as for the GEMM, and routed rows are grouped in tiles of kMaxGemvRows.
void multiply_by_warp(Launcher& launcher, const Product& product, bool routing_settled);

void launch_by_warp(Launcher& launcher, const ByWarpArgs& args, const LaunchShape& shape);

}  // namespace nibble::cuda
