#pragma once

#include <type_traits>

#include "backend/cuda/kernels/gemm/gemm_items.cuh"

// The warps that multiply, but for their inner loop, which differs between GPUs. See gemm.h.
namespace nibble::cuda {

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

__device__ __forceinline__ const std::byte* staged_unit(const StageCursor& cursor, const ItemWeights& weights,
                                                        int half) {
  return cursor.weights() + (half * kGemmConsumerWarps + warp_index()) * weights.layout.bytes;
}

// A consumer's reader of one tile in a stage. Its operands are scaled, and so rounded to bf16.
template <class F>
class ScaledReader {
 public:
  __device__ __forceinline__ ScaledReader(const StageCursor& cursor, const ItemWeights& weights, int half)
      : reader_(staged_unit(cursor, weights, half), weights.decoding) {}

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
    if constexpr (!F::kInteger && F::kRawExponent != 0) {
      both = multiply_bf16(both, bf16_pair_power_of_two(kFloatScaleBoost));
    }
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
template <int kRows, class Sum = float>
using GemmSums = Sum[2][kRows / 8][4];

// Finishes and stores a lane's sums: for each half, two neighbouring columns of the output.
template <int kRows>
class ResultWriter {
 public:
  __device__ __forceinline__ ResultWriter(const GemmArgs& args, const GemmItem& item) : args_(args), item_(item) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) places_[i] = place_of(i * kWarpLanes + lane_index());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const MatrixView& matrix = *item.matrix[half];
      const float shortfall = args.product.input.scales != nullptr ? 1 : operand_shortfall(matrix.layout.codes);
      const int matrix_row = (item.first_tile[half] + warp_index()) * kTileRows + lane_index() / 4 * 2;
      col_[half] = item.first_col + matrix_row;
      cols_[half] = min(matrix.rows - matrix_row, 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        scale_[half][i] = i < cols_[half] ? row_scale(matrix, matrix_row + i) * shortfall : 0;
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
      const Gating gating = output.gating;
      for_each_row(sums, [&](int row, float2 gate, float2 value) {
        const uint32_t pair = pack_bf16(activate(gating, gate.x, value.x), activate(gating, gate.y, value.y));
        store_if(row >= 0 && cols_[0] > 0, pair_at<uint32_t>(row, 0), pair);
      });
    } else if (output.mode == OutputMode::accumulate) {
      for_each_pair<float2>(sums, [](bool present, float2* to, float2 pair) { add_pair_if(present, to, pair); });
    } else if (output.rows.float32) {
      for_each_pair<float2>(sums, [](bool present, float2* to, float2 pair) { store_if(present, to, pair); });
    } else {
      for_each_pair<uint32_t>(
          sums, [](bool present, uint32_t* to, float2 pair) { store_if(present, to, pack_bf16(pair.x, pair.y)); });
    }
  }

 private:
  static constexpr int kLaneRows = divide_up(kRows, kWarpLanes);

  struct RowPlace {
    int row;  // of the output, or negative beyond the item
    float factor;
  };

  __device__ __forceinline__ RowPlace place_of(int item_row) const {
    if (item_row >= item_.rows) return {-1, 0};
    const int row = product_row(args_, item_, item_row);
    const ProductInput& input = args_.product.input;
    const float scale = input.scales == nullptr ? 1 : input.scales[input.source_row(row)];
    return {row + item_.split * args_.product.rows, scale * row_factor(args_.product.output, row)};
  }

  template <class Pair>
  __device__ __forceinline__ Pair* pair_at(int row, int half) const {
    const Rows& rows = args_.product.output.rows;
    std::byte* in_first_row = rows.data + (col_[half] >> 1) * int64_t{sizeof(Pair)};
    return &as<Pair>(in_first_row + int64_t{row} * (rows.stride * static_cast<int>(sizeof(Pair) / 2)));
  }

  // A lane's pair for the first or second of its rows in a group of eight.
  __device__ __forceinline__ float2 finish(int half, const float (&sums)[4], int i, float factor) const {
    return {sums[i] * factor * scale_[half][0] + bias_[half][0],
            sums[i + 2] * factor * scale_[half][1] + bias_[half][1]};
  }

  // Calls take(output row, first half's pair, second half's pair). The tensor cores stand idle meanwhile, so there is
  // no branch and no load in it.
  template <class Take>
  __device__ __forceinline__ void for_each_row(const GemmSums<kRows>& sums, const Take& take) const {
#pragma unroll
    for (int group = 0; group < kRows / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int holder = group % 4 * 8 + lane_index() % 4 * 2 + i;
        const int row = __shfl_sync(kAllLanes, places_[group / 4].row, holder);
        const float factor = __shfl_sync(kAllLanes, places_[group / 4].factor, holder);
        take(row, finish(0, sums[0][group], i, factor), finish(1, sums[1][group], i, factor));
      }
    }
  }

  template <class Pair, class Take>
  __device__ __forceinline__ void for_each_pair(const GemmSums<kRows>& sums, const Take& take) const {
    for_each_row(sums, [&](int row, float2 first, float2 second) {
      take(row >= 0 && cols_[0] > 0, pair_at<Pair>(row, 0), first);
      take(row >= 0 && cols_[1] > 0, pair_at<Pair>(row, 1), second);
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
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [row, factor] = place_of(group * 8 + lane_index() % 4 * 2 + i);
        if (row < 0) continue;
        float2 first = finish(0, sums[0][0], i, factor);
        const float2 second = finish(1, sums[1][0], i, factor);
        if (args_.product.matrices.paired) {
          first = {activate(output.gating, first.x, second.x), activate(output.gating, first.y, second.y)};
        } else {
          emit_pair(row, 1, second);
        }
        emit_pair(row, 0, first);
      }
#pragma unroll
      for (int i = 0; i < kRows / 2 - 4; ++i) {
        sums[0][i / 4][i % 4] = sums[0][i / 4 + 1][i % 4];
        sums[1][i / 4][i % 4] = sums[1][i / 4 + 1][i % 4];
      }
    }
  }

  const GemmArgs& args_;
  const GemmItem& item_;
  RowPlace places_[kLaneRows];  // of every 32nd row of the item, from the lane's number
  int col_[2];
  int cols_[2];  // how many of the two are in the matrix
  float scale_[2][2];
  float bias_[2][2];
};

// A consumer warp's sums on their way from a block to its like in the next team.
template <int kRows, class Sum>
class Handover {
 public:
  __device__ __forceinline__ Handover(const GemmArgs& args, int from_block)
      : slot_(from_block * kGemmConsumerWarps + warp_index()), handed_(args.handed) {}

  __device__ __forceinline__ void give(const GemmSums<kRows, Sum>& sums) const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const Sum(&own)[4] = sums[i % 2][i / 2];
      __stcg(quad(i), Quad{own[0], own[1], own[2], own[3]});
    }
    __syncwarp();
    if (lane_index() == 0) raise_flag(handed_.counters + slot_);
  }

  __device__ __forceinline__ void take(GemmSums<kRows, Sum>& sums) const {
    while (!is_raised(handed_.counters + slot_)) __nanosleep(100);
    __syncwarp();
    if (lane_index() == 0) handed_.counters[slot_] = 0;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const Quad given = __ldcg(quad(i));
      Sum(&own)[4] = sums[i % 2][i / 2];
      own[0] = given.x;
      own[1] = given.y;
      own[2] = given.z;
      own[3] = given.w;
    }
  }

 private:
  using Quad = std::conditional_t<std::is_same_v<Sum, float>, float4, int4>;
  static constexpr int kQuads = kRows / 4;

  __device__ __forceinline__ Quad* quad(int i) const {
    return reinterpret_cast<Quad*>(handed_.data) + (slot_ * kQuads + i) * kWarpLanes + lane_index();
  }

  int slot_;
  const PartialSums& handed_;
};

// multiply(weights, cursor, sums) takes an item's stages from the ring. The producers have waited for the kernels
// before by the time that a stage is full, and nothing is written until then.
template <int kRows, class Sum = float, class Multiply>
__device__ __forceinline__ void consume(const GemmArgs& args, const Multiply& multiply) {
  const GemmItems<kRows> items(args);
  StageCursor cursor(args);
  for (int turn = 0; turn < items.count(); ++turn) {
    const GemmItem item = items[turn];
    if (item.empty()) continue;
    const ItemWeights weights{LaneDecoding(*item.matrix[0]), item.matrix[0]->layout, item.end_unit - item.first_unit,
                              args.input_by_map};
    const int block = static_cast<int>(blockIdx.x);
    GemmSums<kRows, Sum> sums = {};
    if (item.continues) Handover<kRows, Sum>(args, block - items.team_blocks()).take(sums);
    multiply(weights, cursor, sums);
    if (item.hands_on) {
      Handover<kRows, Sum>(args, block).give(sums);
      continue;
    }
    GemmSums<kRows> results;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      results[i % 2][i / 8][i / 2 % 4] = static_cast<float>(sums[i % 2][i / 8][i / 2 % 4]);
    }
    ResultWriter<kRows>(args, item).write(results);
  }
}

}  // namespace nibble::cuda
