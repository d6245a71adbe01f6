#pragma once

#include "backend/cuda/kernels/gemm/gemm_consumer.cuh"
#include "backend/cuda/kernels/gemm/gemm_producer.cuh"

// The product for many rows on any GPU from Ampere on.
namespace nibble::cuda {

template <int kRows, class Reader, class Sum>
__device__ __forceinline__ void multiply_stage(const ItemWeights& weights, const StageCursor& cursor,
                                               GemmSums<kRows, Sum>& sums) {
  // One load brings both halves of a step for 16 rows.
  const int lane = lane_index();
  const int lane_at = (lane / 16 * 8 + lane % 8) * kPanelRowBytes + (lane / 8 % 2 ^ lane % 8) * kChunkBytes;
  Reader readers[2] = {{cursor, weights, 0}, {cursor, weights, 1}};
  const uint32_t input = shared_address(cursor.input());
#pragma unroll
  for (int step = 0; step < Reader::kSteps; ++step) {
    uint32_t a[2][4];
    readers[0].read_step(step, a[0]);
    readers[1].read_step(step, a[1]);
    const int offset = step_offset<kRows>(step);
    const uint32_t step_input = input + (lane_at ^ offset % kPanelRowBytes) + offset / kPanelRowBytes * kPanelRowBytes;
#pragma unroll
    for (int group = 0; group < kRows / 8; group += 2) {
      uint32_t b[4];
      load_matrices(b, step_input + group * 8 * kPanelRowBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Reader::multiply(sums[half][group], a[half], b[0], b[1]);
        Reader::multiply(sums[half][group + 1], a[half], b[2], b[3]);
      }
    }
  }
}

template <int kRows, class Reader, class Sum>
__device__ __forceinline__ void multiply_by_mma(const ItemWeights& weights, StageCursor& cursor,
                                                GemmSums<kRows, Sum>& sums) {
#pragma unroll 1
  for (int stage = 0; stage < weights.stages; ++stage, cursor.advance()) {
    cursor.await_full();
    if constexpr (Reader::kScalesSums) {
      GemmSums<kRows> unscaled = {};
      multiply_stage<kRows, Reader>(weights, cursor, unscaled);
#pragma unroll
      for (int half = 0; half < 2; ++half) add_scaled(sums[half], unscaled[half], unit_scales(cursor, weights, half));
    } else {
      multiply_stage<kRows, Reader>(weights, cursor, sums);
    }
    __syncwarp();
    arrive_if(lane_index() == 0, cursor.free_barrier());
  }
}

// The body of a kernel.
template <int kRows, class Sum, class Multiply>
__device__ __forceinline__ void run_mma_gemm(const GemmArgs& args, const Multiply& multiply) {
  begin_gemm(args);
  __syncthreads();
  if (warp_index() < kGemmConsumerWarps) {
    consume<kRows, Sum, false>(args, multiply);
  } else {
    produce<kRows, false>(args);
  }
}

}  // namespace nibble::cuda
