#pragma once

#include "backend/cuda/kernels/gemm/gemm.h"
#include "backend/cuda/kernels/gemm/product_io.cuh"

// The work and the ring that a block's producers and consumers share. See gemm.h.
namespace nibble::cuda {

// Consumer warp w has tile first_tile[h] + w of matrix[h], for each half h.
struct GemmItem {
  const MatrixView* matrix[2];
  int first_tile[2];
  int first_col;
  int first_unit;
  int end_unit;
  int first_row;  // in Routing::sorted_rows, if routed
  int rows;
  int split;
  // With stream-K, the team before has summed the units up to these, or the team after will go on from them.
  bool continues = false;
  bool hands_on = false;

  __device__ __forceinline__ bool empty() const { return first_tile[0] >= matrix[0]->tiles(); }
};

// A block's items, in its order. The tensor cores wait while one is worked out, so that takes few instructions.
template <int kRows>
class GemmItems {
 public:
  __device__ __forceinline__ explicit GemmItems(const GemmArgs& args) : args_(args) {
    const Matrices& matrices = args.product.matrices;
    const int strips = args.first_strip[matrices.jobs()];
    row_tiles_ = matrices.routed() ? *matrices.routing.tile_count : divide_up(args.product.rows, kRows);
    count_ = whole_ = small_quotient(row_tiles_ * args.splits * strips - block() + blocks() - 1, blocks());
    // Routed tiles share no weights, so each block is a team.
    team_blocks_ = matrices.routed() ? 1 : row_tiles_;
    const int columns = matrices.routed() ? strips * row_tiles_ : strips;
    if (args.teams == 0 || columns <= args.teams) return;
    whole_ = small_quotient(columns, args.teams) - 1;
    const int shared_units = (columns - whole_ * args.teams) * units();
    const int team = small_quotient(block(), team_blocks_);
    share_start_ = shared_units * team / args.teams;
    share_end_ = shared_units * (team + 1) / args.teams;
    count_ = whole_ + small_quotient(share_end_ - 1, units()) + 1 - small_quotient(share_start_, units());
  }

  __device__ __forceinline__ int count() const { return count_; }
  __device__ __forceinline__ int team_blocks() const { return team_blocks_; }

  // Neighbouring items share weights, which so come from memory once. A team does the strip that it hands on before the
  // one that it is handed, so that none has to wait.
  __device__ __forceinline__ GemmItem operator[](int turn) const {
    const bool shared = turn >= whole_;
    const int strip = shared ? small_quotient(share_end_ - 1, units()) - (turn - whole_) : 0;
    const int in_team = block() - small_quotient(block(), team_blocks_) * team_blocks_;
    const int index = shared ? (whole_ * args_.teams + strip) * team_blocks_ + in_team : block() + turn * blocks();
    GemmItem item = whole_item(index);
    if (!shared) return item;
    item.first_unit = max(share_start_ - strip * units(), 0);
    item.end_unit = min(share_end_ - strip * units(), units());
    item.continues = item.first_unit != 0;
    item.hands_on = item.end_unit != units();
    return item;
  }

 private:
  __device__ __forceinline__ static int block() { return static_cast<int>(blockIdx.x); }
  __device__ __forceinline__ static int blocks() { return static_cast<int>(gridDim.x); }
  __device__ __forceinline__ int units() const { return args_.product.matrices.views[0].units_per_tile(); }

  __device__ __forceinline__ GemmItem whole_item(int index) const {
    const Matrices& matrices = args_.product.matrices;
    const int columns = args_.splits * args_.first_strip[matrices.jobs()];
    const int first_in_band = small_quotient(index, args_.band_tiles * columns) * args_.band_tiles;
    const int in_band = index - first_in_band * columns;
    const int band_tiles = min(args_.band_tiles, row_tiles_ - first_in_band);
    const int column = small_quotient(in_band, band_tiles);
    const int row_tile = first_in_band + in_band - column * band_tiles;
    const int strip = small_quotient(column, args_.splits);
    const int split = column - strip * args_.splits;
    const RowTile rows = matrices.routed()
                             ? matrices.routing.tiles[row_tile]
                             : RowTile{0, row_tile * kRows, min(kRows, args_.product.rows - row_tile * kRows)};
    const int job = job_of_block(args_.first_strip, matrices.jobs(), strip);
    const MatrixView* matrix = &matrices.view(job, rows.expert);
    const int tile = (strip - args_.first_strip[job]) * (matrices.paired ? kGemmConsumerWarps : kGemmItemTiles);
    return {.matrix = {matrix, matrices.paired ? &matrices.view(1, rows.expert) : matrix},
            .first_tile = {tile, matrices.paired ? tile : tile + kGemmConsumerWarps},
            .first_col = matrices.first_col[job],
            .first_unit = small_quotient(matrix->units_per_tile() * split, args_.splits),
            .end_unit = small_quotient(matrix->units_per_tile() * (split + 1), args_.splits),
            .first_row = rows.first,
            .rows = rows.count,
            .split = split};
  }

  const GemmArgs& args_;
  int row_tiles_;
  int team_blocks_;
  int count_;
  int whole_;  // those that come before the shared strips
  // The team's units among those of the shared strips.
  int share_start_ = 0;
  int share_end_ = 0;
};

__device__ __forceinline__ int product_row(const GemmArgs& args, const GemmItem& item, int row) {
  const Matrices& matrices = args.product.matrices;
  return matrices.routed() ? matrices.routing.sorted_rows[item.first_row + row] : item.first_row + row;
}

// A place in the ring of stages. Each stage has a barrier that says it is full, and one that says it is free.
class StageCursor {
 public:
  __device__ __forceinline__ explicit StageCursor(const GemmArgs& args)
      : args_(args), ring_(dynamic_shared() + ((0U - shared_address(dynamic_shared())) & (args.ring.alignment - 1))) {}

  __device__ __forceinline__ std::byte* input() const { return ring_ + stage_ * args_.ring.stage_bytes; }
  __device__ __forceinline__ std::byte* weights() const { return input() + args_.ring.weights_at; }
  __device__ __forceinline__ uint32_t full_barrier() const {
    return shared_address(ring_) + args_.ring.stages * args_.ring.stage_bytes + 16 * stage_;
  }
  __device__ __forceinline__ uint32_t free_barrier() const { return full_barrier() + 8; }
  __device__ __forceinline__ void await_full() const { await_phase(full_barrier(), parity_); }
  __device__ __forceinline__ void await_free() const { await_phase(free_barrier(), parity_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++stage_ < args_.ring.stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  const GemmArgs& args_;
  std::byte* ring_;
  int stage_ = 0;
  int parity_ = 0;
};

// The start of the kernel, for all its threads.
__device__ __forceinline__ void begin_gemm(const GemmArgs& args) {
  warm_arguments(args);
  if (thread_index() == 0) {
    if (args.input_by_map) prefetch_tensor_map(&args.input_map);
    StageCursor cursor(args);
    for (int stage = 0; stage < args.ring.stages; ++stage, cursor.advance()) {
      init_barrier(cursor.full_barrier(), kGemmProducerWarps * (args.input_by_map ? 1 : kWarpLanes));
      init_barrier(cursor.free_barrier(), kGemmConsumerWarps);
    }
  }
  if (args.product.matrices.routed()) await_earlier_kernels();
}

}  // namespace nibble::cuda
