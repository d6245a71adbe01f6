#pragma once

#include "backend/cuda/kernels/gemm/product_io.cuh"
#include "backend/cuda/kernels/gemv/gemv.h"

// How a streaming product is shared between blocks and warps.
namespace nibble::cuda {

// A block's share of a product. One warp works it out early, and gathers here all that the block will need once its
// input is ready: a first look at a kernel's arguments, or at an expert, is a trip to memory.
struct BlockWork {
  MatrixView matrix[2];  // the same twice, unless they are a pair
  ProductInput input;
  ProductOutput output;
  const std::byte* sources[kMaxGemvRows];
  int source_rows[kMaxGemvRows];
  int output_rows[kMaxGemvRows];
  int rows;
  bool plain_input;  // it has the matrix's columns in their order, and is float32 if it has a norm
  int first_col;
  int first_tile;
  int tiles;
  int tile_units;
  // In a pair, half of the warps take each matrix.
  bool paired;
  int side_warps;
  int warp_units;
};

// The rows of a pass. A negative expert is no work.
__device__ __forceinline__ RowTile rows_of_pass(const Product& product, int pass) {
  if (!product.matrices.routed()) return {pass == 0 ? 0 : -1, 0, product.rows};
  return {__ldcg(product.matrices.routing.expert_of_row + pass), pass, 1};
}

// By a whole warp. Runs are multiples of `units_at_once`. Leaves no tiles in a block that has nothing to do.
__device__ __forceinline__ void find_work(const GemvWork& whole, int warps, int units_at_once, BlockWork& work) {
  const Product& product = whole.product;
  const Matrices& matrices = product.matrices;
  const int pass_blocks = whole.first_block[matrices.jobs()];
  const int pass = small_quotient(static_cast<int>(blockIdx.x), pass_blocks);
  const RowTile rows = rows_of_pass(product, pass);
  if (lane_index() == 0) work.tiles = 0;
  if (rows.expert < 0) return;
  const int in_pass = static_cast<int>(blockIdx.x) - pass * pass_blocks;
  const int job = job_of_block(whole.first_block, matrices.jobs(), in_pass);
  const int block = in_pass - whole.first_block[job];
  const int blocks = whole.first_block[job + 1] - whole.first_block[job];
  const int second = matrices.paired ? 1 : job;
  const int row = rows.first + min(lane_index(), rows.count - 1);
  const MatrixView matrix = matrices.routed() ? matrices.by_expert[0][rows.expert] : matrices.views[job];
  const MatrixView value = matrices.routed() ? matrices.by_expert[second & 1][rows.expert] : matrices.views[second];
  if (lane_index() < kMaxGemvRows) {
    work.output_rows[lane_index()] = row;
    const int source_row = product.input.source_row(row);
    work.source_rows[lane_index()] = source_row;
    work.sources[lane_index()] = product.input.rows.at(source_row, 0);
  }
  if (lane_index() != 0) return;
  work.matrix[0] = matrix;
  work.matrix[1] = value;
  work.input = product.input;
  work.output = product.output;
  const int least = small_quotient(matrix.tiles(), blocks);
  const int extra = matrix.tiles() - least * blocks;
  const ProductInput& input = product.input;
  work.rows = rows.count;
  work.plain_input = (input.staged || matrix.column_order == nullptr) && input_width(input, matrix) == matrix.cols &&
                     (input.rows.float32 || !input.norm.enabled);
  work.first_col = matrices.first_col[job];
  work.first_tile = block * least + min(block, extra);
  work.tiles = least + (block < extra ? 1 : 0);
  work.tile_units = matrix.units_per_tile();
  work.paired = matrices.paired;
  work.side_warps = matrices.paired ? warps / 2 : warps;
  work.warp_units =
      align_up(small_quotient(work.tiles * work.tile_units + work.side_warps - 1, work.side_warps), units_at_once);
}

// A warp's run of units, which are numbered through the block's tiles of one matrix.
struct Run {
  int warp;
  int side;
  int first_tile;
  int first_unit;  // in that tile
  int units;

  __device__ __forceinline__ Run(const BlockWork& work, int index)
      : warp(index), side(warp >= work.side_warps ? 1 : 0) {
    const int begin = (warp - side * work.side_warps) * work.warp_units;
    first_tile = small_quotient(begin, work.tile_units);
    first_unit = begin - first_tile * work.tile_units;
    units = min(work.warp_units, work.tiles * work.tile_units - begin);
  }

  __device__ __forceinline__ const std::byte* first_address(const BlockWork& work) const {
    return work.matrix[side].unit(work.first_tile + first_tile, first_unit);
  }
};

}  // namespace nibble::cuda
