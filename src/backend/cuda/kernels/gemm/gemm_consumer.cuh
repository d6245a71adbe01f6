#pragma once

#include "backend/cuda/kernels/gemm/gemm_results.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

// The warps that multiply, but for their inner loop, which differs between GPUs. See gemm.h.
namespace nibble::cuda {

// What a consumer's inner loop needs to know of an item.
struct ItemWeights {
  LaneDecoding decoding;
  UnitLayout layout;
  int stages;
  bool input_by_map;
};

__device__ __forceinline__ const std::byte* staged_unit(const StageCursor& cursor, const ItemWeights& weights,
                                                        int half) {
  return cursor.weights() + (half * kGemmConsumerWarps + warp_index()) * weights.layout.bytes;
}

// For a reader whose operands come without their unit's scales: those of the lane's two rows.
__device__ __forceinline__ float2 unit_scales(const StageCursor& cursor, const ItemWeights& weights, int half) {
  return weights.decoding.scales(staged_unit(cursor, weights, half), 0);
}

template <int kGroups>
__device__ __forceinline__ void add_scaled(float (*sums)[4], const float (&unscaled)[kGroups][4], float2 scales) {
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * (i % 4 < 2 ? scales.x : scales.y);
  }
}

// A consumer's reader of one tile in a stage. Its operands are scaled, and so rounded to bf16.
template <class F>
class ScaledReader {
 public:
  using Sum = float;
  static constexpr int kSteps = F::kSteps;
  static constexpr bool kScalesSums = false;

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

  template <class Sums>
  __device__ __forceinline__ static void multiply(Sums& sums, const uint32_t (&a)[4], uint64_t b) {
    wgmma(sums, a, b);
  }

  __device__ __forceinline__ static void multiply(Sum (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    mma(sums, a, b0, b1);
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

// The second warpgroup starts about a stage late and stays so. Each then multiplies while the other writes its results.
__device__ __forceinline__ void fall_behind(const StageCursor& cursor) {
  constexpr int kCycles = 1500;
  if (uniform_warp_index() < kGemmConsumerWarps / 2) return;
  cursor.await_full();
  for (const int64_t start = clock64(); clock64() - start < kCycles;) __nanosleep(50);
}

// multiply(weights, cursor, sums) takes an item's stages from the ring.
template <int kRows, class Sum = float, bool kHasSpareRegisters = true, class Multiply>
__device__ __forceinline__ void consume(const GemmArgs& args, const Multiply& multiply) {
  const GemmItems<kRows> items(args);
  StageCursor cursor(args);
  for (int turn = 0; turn < items.count(); ++turn) {
    const GemmItem item = items[turn];
    if (item.empty()) continue;
    const ItemWeights weights{LaneDecoding(*item.matrix[0]), item.matrix[0]->layout, item.end_unit - item.first_unit,
                              args.input_by_map};
    const int block = static_cast<int>(blockIdx.x);
    await_earlier_kernels();
    ResultWriter<kRows> writer(args.product);
    if (kHasSpareRegisters) writer.prepare(args, item);
    GemmSums<kRows, Sum> sums = {};
    if (item.continues) Handover<kRows, Sum>(args, block - items.team_blocks()).take(sums);
    if (kRows == 128 && turn == 0 && items.count() > 1) fall_behind(cursor);
    multiply(weights, cursor, sums);
    if (item.hands_on) {
      Handover<kRows, Sum>(args, block).give(sums);
      continue;
    }
    GemmSums<kRows> results;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Sum sum = sums[i % 2][i / 8][i / 2 % 4];
      results[i % 2][i / 8][i / 2 % 4] = static_cast<float>(sum);
    }
    if (!kHasSpareRegisters) writer.prepare(args, item);
    writer.write(results);
  }
}

}  // namespace nibble::cuda
