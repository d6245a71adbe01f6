#pragma once

#include "backend/cuda/kernels/gemm/product_io.cuh"

// The arithmetic that the streaming and the resident gemv share.
namespace nibble::cuda {

// The input is multiplied by 2 to this power to meet raw codes, or their products would underflow.
inline constexpr int kInputBoost = 80;

constexpr uint32_t input_boost(CodeKind codes) {
  return bf16_pair_power_of_two(raw_exponent(codes) != 0 ? kInputBoost : 0);
}

__device__ __forceinline__ uint4 boosted(uint4 pairs, uint32_t boost) {
  return {multiply_bf16(pairs.x, boost), multiply_bf16(pairs.y, boost), multiply_bf16(pairs.z, boost),
          multiply_bf16(pairs.w, boost)};
}

// A lane's sums for its two rows of a tile, from raw codes and a boosted input.
template <class F>
__device__ __forceinline__ float2 at_true_size(float first, float second) {
  constexpr int kShortfall = F::kRawExponent == 0 ? 0 : -F::kRawExponent - kInputBoost;
  constexpr float kFirstFactor = power_of_two(kShortfall);
  constexpr float kSecondFactor = power_of_two(kShortfall - F::kSecondRowShift);
  return {first * kFirstFactor, second * kSecondFactor};
}

// A tile's sums for up to eight rows of the input, or for one. Lane 4g + t has tile rows 2g and 2g + 1.
//
// Scales are applied to each group's sum, in float32. The tensor cores take off the zero points too, which doubles
// their work. One row leaves them seven columns to spare, so that a single product sums its inputs for every step.
template <class F, bool kOneRow>
class TileSums {
 public:
  // `input` is the lane's address for load_matrices().
  __device__ __forceinline__ void add_unit(UnitReader<F> reader, uint32_t input) {
    uint32_t b[4];
#pragma unroll
    for (int group = 0; group < F::kGroups; ++group) {
      const float2 scales = reader.scales(group);
      float group_sums[4] = {};
      float zero_sums[4] = {};
      uint32_t zeros[4] = {};
      if constexpr (kZerosByStep) {
        zeros[0] = zeros[2] = reader.negated_zero(group, 0);
        zeros[1] = zeros[3] = reader.negated_zero(group, 1);
      }
#pragma unroll
      for (int step = group * F::kGroupSteps; step < (group + 1) * F::kGroupSteps; ++step) {
        if (step % 2 == 0) load_matrices(b, input + step * kStepCols * 2);
        uint32_t a[4];
        reader.read_step(step, a);
        mma(group_sums, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
        if constexpr (kZerosByStep) mma(zero_sums, zeros, b[step % 2 * 2], b[step % 2 * 2 + 1]);
      }
#pragma unroll
      for (int i = 0; i < 4; i += kOneRow ? 2 : 1) {
        sums_[i] += (kZerosByStep ? group_sums[i] + zero_sums[i] : group_sums[i]) * (i < 2 ? scales.x : scales.y);
      }
    }
    if constexpr (kZerosAtOnce) take_off_zeros(reader, input);
  }

  // At their true size, for input row 2t + which. The whole warp takes part.
  __device__ __forceinline__ float2 pair(int which) const {
    const auto sum = [&](int i) { return kZerosAtOnce ? sums_[i] + quad_sum(sums_[i + 1]) : sums_[i + which]; };
    return at_true_size<F>(sum(0), sum(2));
  }

 private:
  static constexpr bool kZerosAtOnce = F::kInteger && kOneRow && F::kGroups <= 4;
  static constexpr bool kZerosByStep = F::kInteger && !kZerosAtOnce;

  // Column n of the operand is step n, so lane t gets the sums of steps 2t and 2t + 1, which lie in one group.
  __device__ __forceinline__ void take_off_zeros(const UnitReader<F>& reader, uint32_t input) {
    constexpr uint32_t kOnes = bf16_pair_power_of_two(0);
    uint32_t steps[2];
    load_matrices(steps, input + lane_index() % 8 * kStepCols * 2);
    float totals[4] = {};
    mma(totals, {kOnes, kOnes, kOnes, kOnes}, steps[0], steps[1]);
    const int group = lane_index() % 4 * F::kGroups / 4;
    const float2 scales = reader.scales(group);
    const float total = totals[0] + totals[1];
    sums_[1] += high_bf16(reader.negated_zero(group, 0)) * total * scales.x;
    sums_[3] += high_bf16(reader.negated_zero(group, 1)) * total * scales.y;
  }

  float sums_[4] = {};
};

}  // namespace nibble::cuda
