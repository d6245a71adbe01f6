#pragma once

#include "backend/cuda/kernels/ptx.cuh"
#include "backend/cuda/kernels/views.h"

namespace nibble::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;
inline constexpr int kLineBytes = 128;
inline constexpr float kLog2E = 1.44269504089F;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int block_threads() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarpLanes); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarpLanes); }
// The shuffle tells the compiler that every lane has the same value.
__device__ __forceinline__ int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }
__device__ __forceinline__ int block_warps() { return static_cast<int>(blockDim.x / kWarpLanes); }

// Exact below a million, in a tenth of the instructions.
__device__ __forceinline__ int small_quotient(int dividend, int divisor) {
  return static_cast<int>(__fdividef(static_cast<float>(dividend) + 0.5F, static_cast<float>(divisor)));
}

// The start of a kernel that has nothing to do until its inputs are ready.
__device__ __forceinline__ void begin_kernel() {
  allow_next_kernel();
  await_earlier_kernels();
}

// Each line of a kernel's arguments is a trip to memory the first time. A warp takes each, so that the trips overlap.
template <class Args>
__device__ __forceinline__ void warm_arguments(const Args& args) {
  constexpr int kLineWords = 16;
  const int word = min(warp_index() * kLineWords, static_cast<int>(sizeof(Args) / 4 - 1));
  // The compiler would drop a load that nothing depends on.
  if (reinterpret_cast<const uint32_t*>(&args)[word] == 0x9E3779B9) __nanosleep(0);
}

// Brings a constant array, or nothing if it is null, near while earlier kernels finish. The whole block takes part.
__device__ __forceinline__ void prefetch_array(const void* array, int bytes) {
  if (array == nullptr) return;
#pragma unroll 1
  for (int at = thread_index() * kLineBytes; at < bytes; at += block_threads() * kLineBytes) {
    prefetch_line(static_cast<const std::byte*>(array) + at);
  }
}

template <class T>
__device__ __forceinline__ T& as(std::byte* address) {
  return *reinterpret_cast<T*>(address);
}

template <class T>
__device__ __forceinline__ const T& as(const std::byte* address) {
  return *reinterpret_cast<const T*>(address);
}

__device__ __forceinline__ float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }
__device__ __forceinline__ uint16_t to_bf16(float value) { return static_cast<uint16_t>(pack_bf16(value, 0)); }

// Small floats widen by moving their bits into place and multiplying away the difference in exponent bias.
__device__ __forceinline__ float from_e4m3(uint32_t bits) {
  return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7F) << 20) * 0x1p120F;
}

// Bytes 1 and 3 as two bf16 values, 2^120 times too small.
__device__ __forceinline__ uint32_t raw_odd_e4m3(uint32_t bytes) {
  return mask_and_flip(bytes >> 4, 0x07F007F0, bytes & 0x80008000);
}

__device__ __forceinline__ uint32_t widen_e4m3_pair(uint32_t bytes, bool upper) {
  constexpr uint32_t kTwoTo120 = 0x7B807B80;
  return multiply_bf16(extend_signs(bytes, upper) << 4 & 0x87F087F0, kTwoTo120);
}

__device__ __forceinline__ uint4 widen_e4m3(uint2 bytes) {
  return {widen_e4m3_pair(bytes.x, false), widen_e4m3_pair(bytes.x, true), widen_e4m3_pair(bytes.y, false),
          widen_e4m3_pair(bytes.y, true)};
}

__device__ __forceinline__ float load(const Rows& rows, int row, int col) {
  return rows.float32 ? as<float>(rows.at(row, col)) : low_bf16(as<uint16_t>(rows.at(row, col)));
}

__device__ __forceinline__ void store(const Rows& rows, int row, int col, float value) {
  if (rows.float32) {
    as<float>(rows.at(row, col)) = value;
  } else {
    as<uint16_t>(rows.at(row, col)) = to_bf16(value);
  }
}

// Eight neighbours in a row, the first on a multiple of 8.
struct Octet {
  float values[8];

  __device__ __forceinline__ static Octet from_floats(const void* address) {
    const float4 low = static_cast<const float4*>(address)[0];
    const float4 high = static_cast<const float4*>(address)[1];
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ __forceinline__ static Octet load(const Rows& rows, int row, int col) {
    if (rows.float32) return from_floats(rows.at(row, col));
    const uint4 pairs = as<uint4>(rows.at(row, col));
    return {{low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y), low_bf16(pairs.z),
             high_bf16(pairs.z), low_bf16(pairs.w), high_bf16(pairs.w)}};
  }

  __device__ __forceinline__ uint4 packed() const {
    return {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]), pack_bf16(values[4], values[5]),
            pack_bf16(values[6], values[7])};
  }

  __device__ __forceinline__ void store(const Rows& rows, int row, int col) const {
    if (rows.float32) {
      as<float4>(rows.at(row, col)) = {values[0], values[1], values[2], values[3]};
      as<float4>(rows.at(row, col + 4)) = {values[4], values[5], values[6], values[7]};
    } else {
      as<uint4>(rows.at(row, col)) = packed();
    }
  }
};

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Over the four lanes that share a row of the tensor cores' sums.
__device__ __forceinline__ float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

__device__ __forceinline__ float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// At most once in a kernel.
__device__ __forceinline__ float block_sum(float value) {
  __shared__ float warp_sums[kWarpLanes];
  value = warp_sum(value);
  if (lane_index() == 0) warp_sums[warp_index()] = value;
  __syncthreads();
  return warp_sum(lane_index() < block_warps() ? warp_sums[lane_index()] : 0);
}

// Likewise, of values that are not negative.
__device__ __forceinline__ float block_max(float value) {
  __shared__ float warp_maxima[kWarpLanes];
  value = warp_max(value);
  if (lane_index() == 0) warp_maxima[warp_index()] = value;
  __syncthreads();
  return warp_max(lane_index() < block_warps() ? warp_maxima[lane_index()] : 0);
}

// What a norm multiplies by, besides its weight.
__device__ __forceinline__ float norm_factor(const NormView& norm, float squares, int width) {
  return norm.enabled ? rsqrtf(squares / static_cast<float>(width) + norm.epsilon) : 1;
}

__device__ __forceinline__ float norm_weight(const NormView& norm, int col) {
  return norm.weight == nullptr ? 1 : norm.weight[col];
}

// factor * sigmoid(x), in a few instructions.
__device__ __forceinline__ float times_sigmoid(float factor, float x) {
  return __fdividef(factor, 1 + fast_exp2(-kLog2E * x));
}

__device__ __forceinline__ float activate(const Gating& gating, float gate, float value) {
  const GatedTerms terms = gated_terms(gating, gate, value);
  return times_sigmoid(terms.gate, terms.exponent) * terms.value;
}

// An integer that sorts as the float does.
__device__ __forceinline__ uint32_t sort_key(float value) {
  const uint32_t bits = __float_as_uint(value == 0 ? 0.0F : value);
  return (bits & 0x80000000) != 0 ? ~bits : bits | 0x80000000;
}

__device__ __forceinline__ float from_sort_key(uint32_t key) {
  return __uint_as_float((key & 0x80000000) != 0 ? key & 0x7FFFFFFF : ~key);
}

// True in the last of `blocks` to get here, which then sees all that the others wrote. It leaves the counter at zero.
__device__ __forceinline__ bool is_last_block(uint32_t* counter, int blocks) {
  __syncthreads();
  const bool last = thread_index() == 0 && count_in_order(counter, blocks - 1) == blocks - 1;
  return __syncthreads_or(last) != 0;
}

}  // namespace nibble::cuda
