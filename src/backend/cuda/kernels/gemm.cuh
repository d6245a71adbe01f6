#pragma once

#include "backend/cuda/kernels/gemm.h"
#include "backend/cuda/kernels/product_io.cuh"

// All of the product for many rows but its inner loop, which differs between GPUs. See gemm.h.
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
#pragma unroll 4
      for (int at = thread_index() % kSlotThreads * kChunkBytes; at < unit_bytes_; at += kSlotThreads * kChunkBytes) {
        copy_chunk(to + at, from + at);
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
        panels_(unit_cols(item.matrix[0]->layout.codes) / kPanelCols) {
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
      const auto each_row = [&](const std::byte* from, auto... bytes) {
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) {
          if (row_chunks_[i] < 0) continue;
          copy_chunk(to + 16 * i * kPanelRowBytes, from + int64_t{row_chunks_[i]} * kChunkBytes, bytes...);
        }
      };
      if (col + 8 <= width_) {
        each_row(data_ + 2 * col);
      } else {
        each_row(col < width_ ? data_ + 2 * col : data_, 2 * max(width_ - col, 0));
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
           item.first_row, cursor.full_barrier());
}

template <int kRows, bool kBulk>
__device__ __forceinline__ void produce(const GemmArgs& args) {
  const GemmItems<kRows> items(args);
  StageCursor cursor(args);
  bool waited = args.product.matrices.routed();
  if (waited) allow_next_kernel();
  for (int index = static_cast<int>(blockIdx.x); index < items.count(); index += static_cast<int>(gridDim.x)) {
    const GemmItem item = items[index];
    if (item.empty()) continue;
    const WeightCopier<kBulk> weights(args, item);
    const InputCopier<kRows> input(args, item);
    // The first weights need not wait for the kernels before.
    int early_stages = waited ? 0 : min(args.stages, item.end_unit - item.first_unit);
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

// What a consumer's inner loop needs to know of an item.
struct ItemWeights {
  LaneDecoding decoding;
  UnitLayout layout;
  int stages;
  bool input_by_map;
};

// Operands stay a little too small, as the factor that would make up all of raw_exponent() is beyond bf16.
inline constexpr int kIntegerBoost = 127;
inline constexpr int kFloatScaleBoost = 100;

constexpr float operand_shortfall(CodeKind codes) {
  constexpr float kInteger = power_of_two(-raw_exponent(CodeKind::int4) - kIntegerBoost);
  constexpr float kFp4 = power_of_two(-raw_exponent(CodeKind::fp4) - kFloatScaleBoost);
  constexpr float kFp8 = power_of_two(-raw_exponent(CodeKind::fp8) - kFloatScaleBoost);
  if (codes == CodeKind::int4 || codes == CodeKind::int8) return kInteger;
  return codes == CodeKind::fp4 ? kFp4 : codes == CodeKind::fp8 ? kFp8 : 1;
}

// A consumer's reader of one tile in a stage. Its operands are scaled, and so rounded to bf16.
template <class F>
class ScaledReader {
 public:
  __device__ __forceinline__ ScaledReader(const StageCursor& cursor, const ItemWeights& weights, int half)
      : reader_(cursor.weights() + (half * kGemmConsumerWarps + warp_index()) * weights.layout.bytes,
                weights.decoding) {}

  __device__ __forceinline__ void read_step(int step, uint32_t (&a)[4]) {
    reader_.read_step(step, a);
    if constexpr (F::kScaled) {
      if (step % F::kGroupSteps == 0) begin_group(step / F::kGroupSteps);
#pragma unroll
      for (int reg = 0; reg < 4; ++reg) {
        if constexpr (F::kInteger) a[reg] = multiply_add_bf16(a[reg], boost(reg % 2), offsets_[reg % 2]);
        a[reg] = multiply_bf16(a[reg], scales_[reg % 2]);
      }
    }
  }

 private:
  static constexpr uint32_t boost(int row) { return bf16_pair_power_of_two(kIntegerBoost - row * F::kSecondRowShift); }

  __device__ __forceinline__ void begin_group(int group) {
    uint32_t both = reader_.bf16_scales(group);
    if constexpr (!F::kInteger && F::kRawExponent != 0)
      both = multiply_bf16(both, bf16_pair_power_of_two(kFloatScaleBoost));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scales_[row] = __byte_perm(both, 0, row == 0 ? 0x1010 : 0x3232);
      if constexpr (F::kInteger) offsets_[row] = multiply_bf16(reader_.negated_zero(group, row), boost(row));
    }
  }

  UnitReader<F> reader_;
  uint32_t scales_[2] = {};
  uint32_t offsets_[2] = {};
};

// Where a step's columns are in row 0 of a stage's input, before swizzling.
template <int kRows>
constexpr int step_offset(int step) {
  constexpr int kPanelSteps = kPanelCols / kStepCols;
  return step / kPanelSteps * kRows * kPanelRowBytes + step % kPanelSteps * kStepCols * 2;
}

// [half][8 rows of the input][as mma() has them]
template <int kRows>
using GemmSums = float[2][kRows / 8][4];

// Finishes and stores a lane's sums: for each half, two neighbouring columns of the output.
template <int kRows>
class ResultWriter {
 public:
  __device__ __forceinline__ ResultWriter(const GemmArgs& args, const GemmItem& item) : args_(args), item_(item) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const MatrixView& matrix = *item.matrix[half];
      const int matrix_row = (item.first_tile[half] + warp_index()) * kTileRows + lane_index() / 4 * 2;
      col_[half] = item.first_col + matrix_row;
      cols_[half] = min(matrix.rows - matrix_row, 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        scale_[half][i] =
            i < cols_[half] ? row_scale(matrix, matrix_row + i) * operand_shortfall(matrix.layout.codes) : 0;
        bias_[half][i] = i < cols_[half] && item.split == 0 ? bias_at(matrix, matrix_row + i) : 0;
      }
    }
  }

  __device__ __forceinline__ void write(GemmSums<kRows>& sums) const {
    const ProductOutput& output = args_.product.output;
    const bool paired = args_.product.matrices.paired;
    const bool in_pairs = (output.rows.stride | item_.first_col | item_.matrix[0]->rows) % 2 == 0;
    if (!in_pairs || output.mode == OutputMode::gate || (paired && output.rows.float32)) return write_singly(sums);
    if (paired) {
      for_each_row(sums, [&](int row, float2 gate, float2 value) {
        if (cols_[0] <= 0) return;
        (&as<uint32_t>(output.rows.data))[pair_index(row, 0)] =
            pack_bf16(activate(output.gating, gate.x, value.x), activate(output.gating, gate.y, value.y));
      });
    } else if (output.mode == OutputMode::accumulate) {
      for_each_pair(sums, [&](int64_t index, float2 pair) { add_pair(&as<float2>(output.rows.data) + index, pair); });
    } else if (output.rows.float32) {
      for_each_pair(sums, [&](int64_t index, float2 pair) { (&as<float2>(output.rows.data))[index] = pair; });
    } else {
      for_each_pair(sums, [&](int64_t index, float2 pair) {
        (&as<uint32_t>(output.rows.data))[index] = pack_bf16(pair.x, pair.y);
      });
    }
  }

 private:
  __device__ __forceinline__ int64_t pair_index(int row, int half) const {
    return int64_t{row} * (args_.product.output.rows.stride >> 1) + (col_[half] >> 1);
  }

  // Calls take(output row, first half's pair, second half's pair) for the lane's two rows of a group of eight.
  template <class Take>
  __device__ __forceinline__ void finish_group(int group, const float (&first)[4], const float (&second)[4],
                                               const Take& take) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int item_row = group * 8 + lane_index() % 4 * 2 + i;
      if (item_row >= item_.rows) continue;
      const int row = product_row(args_, item_, item_row);
      const float factor = row_factor(args_.product.output, row);
      const auto finish = [&](int half, const float(&sums)[4]) {
        return float2{sums[i] * factor * scale_[half][0] + bias_[half][0],
                      sums[i + 2] * factor * scale_[half][1] + bias_[half][1]};
      };
      take(row + item_.split * args_.product.rows, finish(0, first), finish(1, second));
    }
  }

  template <class Take>
  __device__ __forceinline__ void for_each_row(const GemmSums<kRows>& sums, const Take& take) const {
#pragma unroll
    for (int group = 0; group < kRows / 8; ++group) finish_group(group, sums[0][group], sums[1][group], take);
  }

  template <class Take>
  __device__ __forceinline__ void for_each_pair(const GemmSums<kRows>& sums, const Take& take) const {
    for_each_row(sums, [&](int row, float2 first, float2 second) {
      if (cols_[0] > 0) take(pair_index(row, 0), first);
      if (cols_[1] > 0) take(pair_index(row, 1), second);
    });
  }

  // The rare cases share one rolled loop. Registers cannot be indexed, so it moves the sums down as it goes.
  __device__ __forceinline__ void write_singly(GemmSums<kRows>& sums) const {
    const ProductOutput& output = args_.product.output;
    const auto emit_pair = [&](int row, int half, float2 pair) {
      if (cols_[half] > 0) emit(output, row, col_[half], pair.x);
      if (cols_[half] > 1) emit(output, row, col_[half] + 1, pair.y);
    };
#pragma unroll 1
    for (int group = 0; group * 8 < item_.rows; ++group) {
      finish_group(group, sums[0][0], sums[1][0], [&](int row, float2 first, float2 second) {
        if (args_.product.matrices.paired) {
          first = {activate(output.gating, first.x, second.x), activate(output.gating, first.y, second.y)};
        } else {
          emit_pair(row, 1, second);
        }
        emit_pair(row, 0, first);
      });
#pragma unroll
      for (int i = 0; i < kRows / 2 - 4; ++i) {
        sums[0][i / 4][i % 4] = sums[0][i / 4 + 1][i % 4];
        sums[1][i / 4][i % 4] = sums[1][i / 4 + 1][i % 4];
      }
    }
  }

  const GemmArgs& args_;
  const GemmItem& item_;
  int col_[2];
  int cols_[2];  // how many of the two are in the matrix
  float scale_[2][2];
  float bias_[2][2];
};

// multiply(weights, cursor, sums) takes an item's stages from the ring. The producers have waited for the kernels
// before by the time that a stage is full, and nothing is written until then.
template <int kRows, class Multiply>
__device__ __forceinline__ void consume(const GemmArgs& args, const Multiply& multiply) {
  const GemmItems<kRows> items(args);
  StageCursor cursor(args);
  for (int index = static_cast<int>(blockIdx.x); index < items.count(); index += static_cast<int>(gridDim.x)) {
    const GemmItem item = items[index];
    if (item.empty()) continue;
    const ItemWeights weights{LaneDecoding(*item.matrix[0]), item.matrix[0]->layout, item.end_unit - item.first_unit,
                              args.input_by_map};
    GemmSums<kRows> sums = {};
    multiply(weights, cursor, sums);
    ResultWriter<kRows>(args, item).write(sums);
  }
}

}  // namespace nibble::cuda
