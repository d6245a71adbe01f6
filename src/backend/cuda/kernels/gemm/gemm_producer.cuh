#pragma once

#include "backend/cuda/kernels/gemm/gemm_items.cuh"

// The warps that fill the ring. See gemm.h.
namespace nibble::cuda {

// Copies an item's weights. Tiles beyond the matrix are left as they are, and their results dropped.
template <bool kBulk>
class WeightCopier {
 public:
  __device__ __forceinline__ WeightCopier(const GemmArgs& args, const GemmItem& item)
      : unit_bytes_(item.matrix[0]->layout.bytes), read_once_(args.weights_read_once) {
    const bool second = slot() >= kGemmConsumerWarps;
    const MatrixView& matrix = second ? *item.matrix[1] : *item.matrix[0];
    const int tile = (second ? item.first_tile[1] : item.first_tile[0]) + slot() % kGemmConsumerWarps;
    tile_ = tile < matrix.tiles() ? matrix.unit(tile, 0) : nullptr;
  }

  __device__ __forceinline__ void copy(const StageCursor& cursor, int unit) const {
    if (tile_ == nullptr) return;
    const std::byte* from = tile_ + unit * unit_bytes_;
    const uint32_t to = shared_address(cursor.weights()) + slot() * unit_bytes_;
    if constexpr (kBulk) {
      if (thread_index() % kSlotThreads != 0) return;
      expect_bytes(cursor.full_barrier(), unit_bytes_);
      copy_bulk(to, from, unit_bytes_, cursor.full_barrier(), cache_policy(read_once_));
    } else {
      constexpr int kStride = kSlotThreads * kChunkBytes;
      constexpr int kRoundBytes = 9 * kStride;  // the commonest units: 4-bit codes and a few scales
#pragma unroll 1
      for (int first = thread_index() % kSlotThreads * kChunkBytes; first < unit_bytes_; first += kRoundBytes) {
#pragma unroll
        for (int at = 0; at < kRoundBytes; at += kStride) {
          copy_chunk_if(at < unit_bytes_ - first, to + first + at, from + first + at);
        }
      }
    }
  }

 private:
  static constexpr int kSlotThreads = kGemmProducerWarps * kWarpLanes / kGemmItemTiles;

  __device__ __forceinline__ static int slot() { return thread_index() / kSlotThreads % kGemmItemTiles; }

  const std::byte* tile_;
  int unit_bytes_;
  bool read_once_;
};

// Copies an item's input. A thread has the same chunk of every 16th row.
template <int kRows>
class InputCopier {
 public:
  __device__ __forceinline__ InputCopier(const GemmArgs& args, const GemmItem& item)
      : data_(args.product.input.rows.data),
        width_(input_width(args.product.input, *item.matrix[0])),
        panels_(args.product.input.scales != nullptr ? 1 : unit_cols(item.matrix[0]->layout.codes) / kPanelCols) {
    const ProductInput& input = args.product.input;
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      const int row = first_row() + 16 * i;
      row_chunks_[i] = row < item.rows ? input.source_row(product_row(args, item, row)) * (input.rows.stride / 8) : -1;
    }
  }

  __device__ __forceinline__ int panels() const { return panels_; }

  __device__ __forceinline__ void copy(const StageCursor& cursor, int unit) const {
    const int chunk = thread_index() % 8;
    uint32_t to =
        shared_address(cursor.input()) + first_row() * kPanelRowBytes + (chunk ^ first_row() % 8) * kChunkBytes;
#pragma unroll 1
    for (int panel = unit * panels_; panel < (unit + 1) * panels_; ++panel, to += kRows * kPanelRowBytes) {
      const int col = panel * kPanelCols + 8 * chunk;
      const std::byte* from = col < width_ ? data_ + 2 * col : data_;
      const auto row_from = [&](int i) { return from + int64_t{row_chunks_[i]} * kChunkBytes; };
      const auto row_to = [&](int i) { return to + 16 * i * kPanelRowBytes; };
      if (col + 8 <= width_) {
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) copy_chunk_if(row_chunks_[i] >= 0, row_to(i), row_from(i));
      } else {
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) {
          if (row_chunks_[i] >= 0) copy_chunk(row_to(i), row_from(i), 2 * max(width_ - col, 0));
        }
      }
    }
  }

 private:
  __device__ __forceinline__ static int first_row() { return thread_index() / 8 % 16; }

  const std::byte* data_;
  int width_;
  int panels_;
  int row_chunks_[kRows / 16];
};

template <int kRows>
__device__ __forceinline__ void copy_input_by_map(const GemmArgs& args, const GemmItem& item, const StageCursor& cursor,
                                                  int unit, int panels) {
  constexpr int kPanelBytes = kRows * kPanelRowBytes;
  const int panel = warp_index() - kGemmConsumerWarps;
  if (panel >= panels || lane_index() != 0) return;
  expect_bytes(cursor.full_barrier(), kPanelBytes);
  copy_box(shared_address(cursor.input()) + panel * kPanelBytes, &args.input_map, (unit * panels + panel) * kPanelCols,
           item.first_row, 0, cursor.full_barrier());
}

template <int kRows, bool kBulk>
__device__ __forceinline__ void produce(const GemmArgs& args) {
  const GemmItems<kRows> items(args);
  StageCursor cursor(args);
  bool waited = args.product.matrices.routed();
  if (waited) allow_next_kernel();
  for (int turn = 0; turn < items.count(); ++turn) {
    const GemmItem item = items[turn];
    if (item.empty()) continue;
    const WeightCopier<kBulk> weights(args, item);
    const InputCopier<kRows> input(args, item);
    // The first weights need not wait for the kernels before. Any more, and the input would wait behind them.
    constexpr int kEarlyStages = 2;
    int early_stages = waited ? 0 : min(min(kEarlyStages, args.ring.stages), item.end_unit - item.first_unit);
    if (!waited) {
      StageCursor early(args);
#pragma unroll 1
      for (int stage = 0; stage < early_stages; ++stage, early.advance()) weights.copy(early, item.first_unit + stage);
      await_earlier_kernels();
      allow_next_kernel();
      waited = true;
    }
#pragma unroll 1
    for (int unit = item.first_unit; unit < item.end_unit; ++unit, cursor.advance()) {
      cursor.await_free();
      if (early_stages > 0) {
        --early_stages;
      } else {
        weights.copy(cursor, unit);
      }
      if (kBulk && args.input_by_map) {
        copy_input_by_map<kRows>(args, item, cursor, unit, input.panels());
        __syncwarp();
        arrive_if(lane_index() == 0, cursor.full_barrier());
      } else {
        input.copy(cursor, unit);
        arrive_after_copies(cursor.full_barrier());
      }
    }
  }
  commit_copies();
  await_copies<0>();
}

}  // namespace nibble::cuda
