#pragma once

#include <type_traits>

#include "backend/cuda/kernels/gemm/gemm_items.cuh"

// Where the consumers' sums go. See gemm.h.
namespace nibble::cuda {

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

// [half][8 rows of the input][as mma() has them]
template <int kRows, class Sum = float>
using GemmSums = Sum[2][kRows / 8][4];

// Finishes and stores a lane's sums: for each half, two neighbouring columns of the output.
template <int kRows>
class ResultWriter {
 public:
  __device__ __forceinline__ explicit ResultWriter(const Product& product) : product_(product) {}

  // Best before the multiplying, so that what it loads arrives meanwhile.
  __device__ __forceinline__ void prepare(const GemmArgs& args, const GemmItem& item) {
    const ProductInput& input = product_.input;
    const ProductOutput& output = product_.output;
    first_row_ = item.split * product_.rows;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int item_row = i * kWarpLanes + lane_index();
      places_[i] = {item_row < item.rows ? product_row(args, item, item_row) : -1, 1};
    }
#pragma unroll
    for (RowPlace& place : places_) {
      if (input.scales != nullptr && place.row >= 0) {
        place.factor = input.scales[small_quotient(place.row, input.repeats)];
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneRows && output.row_factors != nullptr; ++i) {
      places_[i].factor *= output.row_factors[max(places_[i].row, 0)];
    }
    const float shortfall = input.scales != nullptr ? 1 : operand_shortfall(item.matrix[0]->layout.codes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const MatrixView matrix = *item.matrix[half];
      const int matrix_row = (item.first_tile[half] + warp_index()) * kTileRows + lane_index() / 4 * 2;
      col_[half] = item.first_col + matrix_row;
      cols_[half] = min(matrix.rows - matrix_row, 2);
      global_scale_[half] = matrix.global_scale * shortfall;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int inside = min(matrix_row + i, matrix.rows - 1);
        scale_[half][i] = matrix.row_scales == nullptr ? 1 : __ldg(matrix.row_scales + inside);
        bias_[half][i] = matrix.bias == nullptr || item.split != 0 ? 0 : __ldg(matrix.bias + inside);
      }
    }
    in_pairs_ = (output.rows.stride | item.first_col | item.matrix[0]->rows) % 2 == 0;
  }

  __device__ __forceinline__ void write(GemmSums<kRows>& sums) {
    const ProductOutput& output = product_.output;
    const bool paired = product_.matrices.paired;
#pragma unroll
    for (int i = 0; i < 4; ++i) scale_[i / 2][i % 2] *= global_scale_[i / 2];
    if (!in_pairs_ || output.mode == OutputMode::gate || (paired && output.rows.float32)) return write_singly(sums);
    if (paired) {
      const Gating gating = output.gating;
      for_each_row(sums, [&](int row, float2 gate, float2 value) {
        const uint32_t pair = pack_bf16(activate(gating, gate.x, value.x), activate(gating, gate.y, value.y));
        store_if(row >= 0 && cols_[0] > 0, pair_at<uint32_t>(row, 0), pair);
      });
    } else if (output.mode == OutputMode::accumulate) {
      // The assembler puts each conditional addition behind a branch, so a whole tile goes without.
      if (__all_sync(kAllLanes, places_[kLaneRows - 1].row >= 0 && cols_[1] > 0)) {
        for_each_pair<float2>(sums, [](bool /*present*/, float2* to, float2 pair) { add_pair_if(true, to, pair); });
      } else {
        for_each_pair<float2>(sums, [](bool present, float2* to, float2 pair) { add_pair_if(present, to, pair); });
      }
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
    int row;  // of the product, or negative beyond the item
    float factor;
  };

  // That of the lane's first or second row in a group of eight, among the 32 that `held` is of.
  __device__ __forceinline__ static RowPlace place_in(RowPlace held, int group, int i) {
    const int holder = group % 4 * 8 + lane_index() % 4 * 2 + i;
    return {__shfl_sync(kAllLanes, held.row, holder), __shfl_sync(kAllLanes, held.factor, holder)};
  }

  template <class Pair>
  __device__ __forceinline__ Pair* pair_at(int row, int half) const {
    const Rows& rows = product_.output.rows;
    const int row_bytes = rows.stride * static_cast<int>(sizeof(Pair) / 2);
    std::byte* in_first_row = rows.data + int64_t{first_row_} * row_bytes + (col_[half] >> 1) * int64_t{sizeof(Pair)};
    return &as<Pair>(in_first_row + int64_t{row} * row_bytes);
  }

  // A lane's pair for the first or second of its rows in a group of eight.
  __device__ __forceinline__ float2 finish(int half, const float (&sums)[4], int i, float factor) const {
    return {sums[i] * factor * scale_[half][0] + bias_[half][0],
            sums[i + 2] * factor * scale_[half][1] + bias_[half][1]};
  }

  // Calls take(row, first half's pair, second half's pair). The tensor cores stand idle meanwhile, so there is no
  // branch and no load in it.
  template <class Take>
  __device__ __forceinline__ void for_each_row(const GemmSums<kRows>& sums, const Take& take) const {
#pragma unroll
    for (int group = 0; group < kRows / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [row, factor] = place_in(places_[group / 4], group, i);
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

  // The rare cases share one rolled loop. Registers cannot be indexed, so it moves them down as it goes.
  __device__ __forceinline__ void write_singly(GemmSums<kRows>& sums) {
    const ProductOutput& output = product_.output;
    const auto emit_pair = [&](int row, int half, float2 pair) {
      if (cols_[half] > 0) emit(output, first_row_ + row, col_[half], pair.x);
      if (cols_[half] > 1) emit(output, first_row_ + row, col_[half] + 1, pair.y);
    };
#pragma unroll 1
    for (int group = 0; group < kRows / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [row, factor] = place_in(places_[0], group, i);
        if (row < 0) continue;
        float2 first = finish(0, sums[0][0], i, factor);
        const float2 second = finish(1, sums[1][0], i, factor);
        if (product_.matrices.paired) {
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
#pragma unroll
      for (int i = 1; i < kLaneRows && group % 4 == 3; ++i) places_[i - 1] = places_[i];
    }
  }

  const Product& product_;
  RowPlace places_[kLaneRows];  // of every 32nd row of the item, from the lane's number
  int first_row_;               // of the item's split in the output
  bool in_pairs_;
  int col_[2];
  int cols_[2];  // how many of the two are in the matrix
  float global_scale_[2];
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

}  // namespace nibble::cuda
