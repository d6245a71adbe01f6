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

// Brings the sums of a lane's two tile rows, for one row of the input, back to their true size.
template <class F>
__device__ __forceinline__ float2 unboosted(float first, float second) {
  constexpr int kShortfall = F::kRawExponent == 0 ? 0 : -F::kRawExponent - kInputBoost;
  constexpr float kFirstFactor = power_of_two(kShortfall);
  constexpr float kSecondFactor = power_of_two(kShortfall - F::kSecondRowShift);
  return {first * kFirstFactor, second * kSecondFactor};
}

// Scales are applied to each group's sum, in float32. `input` is the lane's address for load_matrices().
template <class F>
__device__ __forceinline__ void multiply_unit(UnitReader<F> reader, uint32_t input, float (&sums)[4]) {
  uint32_t b[4];
#pragma unroll
  for (int group = 0; group < F::kGroups; ++group) {
    const float2 scales = reader.scales(group);
    float group_sums[4] = {};
    // The tensor cores have time to spare, and take off the zero points too.
    float zero_sums[4] = {};
    uint32_t zeros[4] = {};
    if constexpr (F::kInteger) {
      zeros[0] = zeros[2] = reader.negated_zero(group, 0);
      zeros[1] = zeros[3] = reader.negated_zero(group, 1);
    }
#pragma unroll
    for (int step = group * F::kGroupSteps; step < (group + 1) * F::kGroupSteps; ++step) {
      if (step % 2 == 0) load_matrices(b, input + step * kStepCols * 2);
      uint32_t a[4];
      reader.read_step(step, a);
      mma(group_sums, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
      if constexpr (F::kInteger) mma(zero_sums, zeros, b[step % 2 * 2], b[step % 2 * 2 + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] += (F::kInteger ? group_sums[i] + zero_sums[i] : group_sums[i]) * (i < 2 ? scales.x : scales.y);
    }
  }
}

}  // namespace nibble::cuda
