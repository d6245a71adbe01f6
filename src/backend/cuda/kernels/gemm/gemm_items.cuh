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

// A block's items, in its order.
template <int kRows>
class GemmItems {
 public:
  __device__ __forceinline__ explicit GemmItems(const GemmArgs& args)
      : args_(args),
        row_tiles_(args.product.matrices.routed() ? *args.product.matrices.routing.tile_count
                                                  : divide_up(args.product.rows, kRows)),
        whole_(streams() ? strips() / args.teams - 1
                         : divide_up(row_tiles_ * args.splits * strips() - block(), static_cast<int>(gridDim.x))) {}

  __device__ __forceinline__ int count() const {
    return streams() ? whole_ + divide_up(share_start(1), units()) - share_start(0) / units() : whole_;
  }

  // A team does the strip that it hands on first, and the one that it is handed last, so that none has to wait.
  __device__ __forceinline__ GemmItem operator[](int turn) const {
    if (!streams() || turn < whole_) return whole_item(block() + turn * static_cast<int>(gridDim.x));
    const int strip = (share_start(1) - 1) / units() - (turn - whole_);
    GemmItem item = whole_item((whole_ * args_.teams + strip) * row_tiles_ + block() % row_tiles_);
    item.first_unit = max(share_start(0) - strip * units(), 0);
    item.end_unit = min(share_start(1) - strip * units(), units());
    item.continues = item.first_unit != 0;
    item.hands_on = item.end_unit != units();
    return item;
  }

  __device__ __forceinline__ int team_blocks() const { return row_tiles_; }

 private:
  __device__ __forceinline__ static int block() { return static_cast<int>(blockIdx.x); }
  __device__ __forceinline__ bool streams() const { return kRows >= 64 && args_.teams != 0; }
  __device__ __forceinline__ int strips() const { return args_.first_strip[args_.product.matrices.jobs()]; }
  __device__ __forceinline__ int units() const { return args_.product.matrices.views[0].units_per_tile(); }

  // Of the block's team or a later one, among the units of the shared strips.
  __device__ __forceinline__ int share_start(int later) const {
    return (strips() - whole_ * args_.teams) * units() * (block() / row_tiles_ + later) / args_.teams;
  }

  // Neighbouring items share weights, which so come from memory once.
  __device__ __forceinline__ GemmItem whole_item(int index) const {
    const Matrices& matrices = args_.product.matrices;
    const int row_tile = index % row_tiles_;
    const int split = index / row_tiles_ % args_.splits;
    const int strip = index / row_tiles_ / args_.splits;
    const RowTile rows = matrices.routed()
                             ? matrices.routing.tiles[row_tile]
                             : RowTile{0, row_tile * kRows, min(kRows, args_.product.rows - row_tile * kRows)};
    const int job = job_of_block(args_.first_strip, matrices.jobs(), strip);
    const MatrixView* matrix = &matrices.view(job, rows.expert);
    const int tile = (strip - args_.first_strip[job]) * (matrices.paired ? kGemmConsumerWarps : kGemmItemTiles);
    return {.matrix = {matrix, matrices.paired ? &matrices.view(1, rows.expert) : matrix},
            .first_tile = {tile, matrices.paired ? tile : tile + kGemmConsumerWarps},
            .first_col = matrices.first_col[job],
            .first_unit = matrix->units_per_tile() * split / args_.splits,
            .end_unit = matrix->units_per_tile() * (split + 1) / args_.splits,
            .first_row = rows.first,
            .rows = rows.count,
            .split = split};
  }

  const GemmArgs& args_;
  int row_tiles_;
  int whole_;  // items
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
