#pragma once

#include "backend/cuda/kernels/attention/heads.cuh"

namespace nibble::cuda {

// Four neighbouring dimensions of one head, over some of the keys.
struct Partial {
  float4 sums{};
  float most = kLowestScore;
  float total = 0;

  __device__ __forceinline__ void rebase(float highest) {
    const float factor = fast_exp2(most - highest);
    sums = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
    total *= factor;
    most = highest;
  }

  __device__ __forceinline__ void add(float4 other, float other_total, float factor) {
    sums = {sums.x + other.x * factor, sums.y + other.y * factor, sums.z + other.z * factor, sums.w + other.w * factor};
    total += other_total * factor;
  }

  __device__ __forceinline__ void merge(float4 other, float2 most_and_total) {
    rebase(fmaxf(most, most_and_total.x));
    add(other, most_and_total.y, fast_exp2(most_and_total.x - most));
  }

  // Every `leap`th split from `first`. stored(split) gives its sums, and after `quads` of them its most and total.
  // Loading a batch before merging any of it overlaps the waits.
  template <int kBatch = 8, class Stored>
  __device__ __forceinline__ void merge_stored(int first, int leap, int splits, int quad, int quads,
                                               const Stored& stored) {
    for (; first < splits; first += kBatch * leap) {
      float4 others[kBatch];
      float2 weights[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float4* from = stored(min(first + i * leap, splits - 1));
        others[i] = __ldcg(from + quad);
        weights[i] = __ldcg(reinterpret_cast<const float2*>(from + quads));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * leap < splits) merge(others[i], weights[i]);
      }
    }
  }

  // With the lane `distance` away.
  __device__ __forceinline__ void merge_lanes(int distance) {
    const auto theirs = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
    merge({theirs(sums.x), theirs(sums.y), theirs(sums.z), theirs(sums.w)}, {theirs(most), theirs(total)});
  }

  // This comes before the splits are merged, as the gates are then still in the multiprocessor's cache.
  __device__ __forceinline__ void apply_gates(const Attention& attention, int row, int head, int first_dim) {
    if (attention.math.gate == OutputGate::none) return;
    const auto gate = [&](int i) {
      return output_gate(attention, row, head, min(first_dim + i, attention.math.head_dim - 1));
    };
    const float first = gate(0);
    const float4 gates = attention.math.gate == OutputGate::per_head ? float4{first, first, first, first}
                                                                     : float4{first, gate(1), gate(2), gate(3)};
    sums = {sums.x * gates.x, sums.y * gates.y, sums.z * gates.z, sums.w * gates.w};
  }

  __device__ __forceinline__ void write(const Attention& attention, int row, int head, int first_dim) const {
    const int dims = attention.math.head_dim;
    const float factor = output_factor(attention, head, most, total);
    if (dims % 4 == 0 && !attention.output.float32) {
      const uint2 pairs{pack_bf16(sums.x * factor, sums.y * factor), pack_bf16(sums.z * factor, sums.w * factor)};
      if (first_dim < dims) as<uint2>(attention.output.at(row, head * dims + first_dim)) = pairs;
      return;
    }
    const float values[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first_dim + i < dims) store(attention.output, row, head * dims + first_dim + i, values[i] * factor);
    }
  }
};

}  // namespace nibble::cuda
