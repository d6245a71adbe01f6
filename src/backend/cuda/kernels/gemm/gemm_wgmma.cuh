#pragma once

#include "backend/cuda/kernels/gemm/gemm_consumer.cuh"
#include "backend/cuda/kernels/gemm/gemm_producer.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

// The product for many rows on Hopper, where the tensor cores read the input from shared memory themselves, and work
// on one step while the warps decode the next.
namespace nibble::cuda {

// A Reader gives the operands of a stage's tile, step by step, and multiplies by them.
template <int kRows, class Reader, class Sum>
__device__ __forceinline__ void multiply_stages(const ItemWeights& weights, StageCursor& cursor,
                                                GemmSums<kRows, Sum>& sums) {
  // Steps that may be running while the next is decoded. The start of a stage takes longer than one.
  constexpr int kPending = kRows < 64 ? 1 : 2;
  uint32_t unfinished = 0;  // the free barrier of the stage whose last steps may still be running
  pin_registers(sums);
  __builtin_assume(weights.stages > 0);
#pragma unroll 1
  for (int stage = 0; stage < weights.stages; ++stage, cursor.advance()) {
    cursor.await_full();
    fence_shared_for_engines(!weights.input_by_map);
    Reader readers[2] = {{cursor, weights, 0}, {cursor, weights, 1}};
    const uint64_t input = describe_panel(shared_address(cursor.input()));
#pragma unroll
    for (int step = 0; step < Reader::kSteps; ++step) {
      uint32_t a[2][4];
      readers[0].read_step(step, a[0]);
      readers[1].read_step(step, a[1]);
      pin_registers(a);
      begin_wgmmas();
      Reader::multiply(sums[0], a[0], input + step_offset<kRows>(step) / kChunkBytes);
      Reader::multiply(sums[1], a[1], input + step_offset<kRows>(step) / kChunkBytes);
      commit_wgmmas();
      await_wgmmas<kPending>();
      if (step == kPending - 1) arrive_if(lane_index() == 0 && unfinished != 0, unfinished);
    }
    unfinished = cursor.free_barrier();
  }
  await_wgmmas<0>();
  pin_registers(sums);
  arrive_if(lane_index() == 0 && unfinished != 0, unfinished);
}

// For operands that come without their unit's scale. The other warpgroup has the tensor cores while this one scales.
template <int kRows, class Reader>
__device__ __forceinline__ void multiply_and_scale_stages(const ItemWeights& weights, StageCursor& cursor,
                                                          GemmSums<kRows>& sums) {
  constexpr int kPartRows = 64;  // there are no registers for more
#pragma unroll 1
  for (int stage = 0; stage < weights.stages; ++stage, cursor.advance()) {
    cursor.await_full();
    fence_shared_for_engines(!weights.input_by_map);
    const uint64_t input = describe_panel(shared_address(cursor.input()));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Reader reader(cursor, weights, half);
      uint32_t a[Reader::kSteps][4];
#pragma unroll
      for (int step = 0; step < Reader::kSteps; ++step) reader.read_step(step, a[step]);
      const float2 scales = unit_scales(cursor, weights, half);
#pragma unroll
      for (int first = 0; first < kRows; first += kPartRows) {
        const uint64_t part = input + first * kPanelRowBytes / kChunkBytes;
        float unscaled[kPartRows / 8][4];
        pin_registers(a);
        begin_wgmmas();
        wgmma_bytes<false>(unscaled, a[0], part);
#pragma unroll
        for (int step = 1; step < Reader::kSteps; ++step) {
          wgmma_bytes(unscaled, a[step], part + step_offset<kRows>(step) / kChunkBytes);
        }
        commit_wgmmas();
        await_wgmmas<0>();
        pin_registers(unscaled);
        add_scaled(sums[half] + first / 8, unscaled, scales);
      }
    }
    __syncwarp();
    arrive_if(lane_index() == 0, cursor.free_barrier());
  }
}

// A kernel has one inner loop, as the assembler gives up on overlapping when it has many.
template <int kRows, class Reader>
__global__ void __launch_bounds__(kGemmThreads, wgmma_resident_blocks(kRows))
    gemm_wgmma_kernel(const __grid_constant__ GemmArgs args) {
  if constexpr (kHopperCode) {
    begin_gemm(args);
    fence_shared_for_engines(true);
    __syncthreads();
    if (uniform_warp_index() < kGemmConsumerWarps) {
      // The ring leaves little L1 cache, so each register that spills costs a trip to the L2.
      if constexpr (kRows >= 96) grow_registers<224>();
      if constexpr (kRows <= 32) grow_registers<96>();
      consume<kRows, typename Reader::Sum, !Reader::kScalesSums>(
          args, [](const ItemWeights& weights, StageCursor& cursor, auto& sums) {
            if constexpr (Reader::kScalesSums) {
              multiply_and_scale_stages<kRows, Reader>(weights, cursor, sums);
            } else {
              multiply_stages<kRows, Reader>(weights, cursor, sums);
            }
          });
    } else {
      if constexpr (kRows >= 96) shrink_registers<56>();
      if constexpr (kRows <= 32) shrink_registers<48>();
      produce<kRows, true>(args);
    }
  }
}

}  // namespace nibble::cuda
