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

  __device__ __forceinline__ bool empty() const { return first_tile[0] >= matrix[0]->tiles(); }
};

template <int kRows>
class GemmItems {
 public:
  __device__ __forceinline__ explicit GemmItems(const GemmArgs& args)
      : args_(args),
        row_tiles_(args.product.matrices.routed() ? *args.product.matrices.routing.tile_count
                                                  : divide_up(args.product.rows, kRows)) {}

  __device__ __forceinline__ int count() const {
    return row_tiles_ * args_.splits * args_.first_strip[args_.product.matrices.jobs()];
  }

  // Neighbouring items share weights, which so come from memory once.
  __device__ __forceinline__ GemmItem operator[](int index) const {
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

 private:
  const GemmArgs& args_;
  int row_tiles_;
};

__device__ __forceinline__ int product_row(const GemmArgs& args, const GemmItem& item, int row) {
  const Matrices& matrices = args.product.matrices;
  return matrices.routed() ? matrices.routing.sorted_rows[item.first_row + row] : item.first_row + row;
}

// A place in the ring of stages. Each stage has a barrier that says it is full, and one that says it is free.
class StageCursor {
 public:
  __device__ __forceinline__ explicit StageCursor(const GemmArgs& args)
      : args_(args), ring_(dynamic_shared() + (0U - shared_address(dynamic_shared())) % kPanelAlignment) {}

  __device__ __forceinline__ std::byte* input() const { return ring_ + stage_ * args_.stage_bytes; }
  __device__ __forceinline__ std::byte* weights() const { return input() + args_.weights_at; }
  __device__ __forceinline__ uint32_t full_barrier() const {
    return shared_address(ring_) + args_.stages * args_.stage_bytes + 16 * stage_;
  }
  __device__ __forceinline__ uint32_t free_barrier() const { return full_barrier() + 8; }
  __device__ __forceinline__ void await_full() const { await_phase(full_barrier(), parity_); }
  __device__ __forceinline__ void await_free() const { await_phase(free_barrier(), parity_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++stage_ < args_.stages) return;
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
    for (int stage = 0; stage < args.stages; ++stage, cursor.advance()) {
      init_barrier(cursor.full_barrier(), kGemmProducerWarps * (args.input_by_map ? 1 : kWarpLanes));
      init_barrier(cursor.free_barrier(), kGemmConsumerWarps);
    }
  }
  if (args.product.matrices.routed()) await_earlier_kernels();
}

}  // namespace nibble::cuda
