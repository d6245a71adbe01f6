#include "backend/cuda/kernels/gemm/gemm_consumer.cuh"
#include "backend/cuda/kernels/gemm/gemm_producer.cuh"
#include "backend/cuda/kernels/gemm/wgmma.cuh"

// The product for many rows on Hopper, where the tensor cores read the input from shared memory themselves, and work
// on one step while the warps decode the next.
namespace nibble::cuda {
namespace {

template <int kRows, class F>
__device__ __forceinline__ void multiply_stages(const ItemWeights& weights, StageCursor& cursor,
                                                GemmSums<kRows>& sums) {
  // Steps that may be running while the next is decoded. The start of a stage takes longer than one.
  constexpr int kPending = kRows < 64 ? 1 : 2;
  uint32_t unfinished = 0;  // the free barrier of the stage whose last steps may still be running
  pin_registers(sums[0]);
  pin_registers(sums[1]);
#pragma unroll 1
  for (int stage = 0; stage < weights.stages; ++stage, cursor.advance()) {
    cursor.await_full();
    fence_shared_for_engines(!weights.input_by_map);
    ScaledReader<F> readers[2] = {{cursor, weights, 0}, {cursor, weights, 1}};
    const uint64_t input = describe_swizzled(shared_address(cursor.input()));
#pragma unroll
    for (int step = 0; step < F::kSteps; ++step) {
      uint32_t a[2][4];
      readers[0].read_step(step, a[0]);
      readers[1].read_step(step, a[1]);
      pin_registers(a[0]);
      pin_registers(a[1]);
      begin_wgmmas();
      wgmma(sums[0], a[0], input + step_offset<kRows>(step) / kChunkBytes);
      wgmma(sums[1], a[1], input + step_offset<kRows>(step) / kChunkBytes);
      commit_wgmmas();
      await_wgmmas<kPending>();
      if (step == kPending - 1) arrive_if(lane_index() == 0 && unfinished != 0, unfinished);
    }
    unfinished = cursor.free_barrier();
  }
  await_wgmmas<0>();
  pin_registers(sums[0]);
  pin_registers(sums[1]);
  arrive_if(lane_index() == 0 && unfinished != 0, unfinished);
}

// A kernel has one format, as the assembler gives up on overlapping when it has many such loops.
template <int kRows, class F>
__global__ void __launch_bounds__(kGemmThreads, wgmma_resident_blocks(kRows))
    gemm_wgmma_kernel(const __grid_constant__ GemmArgs args) {
  if constexpr (kHopperCode) {
    begin_gemm(args);
    fence_shared_for_engines(true);
    __syncthreads();
    if (uniform_warp_index() < kGemmConsumerWarps) {
      if constexpr (kRows == 128) grow_registers<224>();
      if constexpr (kRows == 32) grow_registers<96>();
      consume<kRows>(args, [](const ItemWeights& weights, StageCursor& cursor, GemmSums<kRows>& sums) {
        multiply_stages<kRows, F>(weights, cursor, sums);
      });
    } else {
      if constexpr (kRows == 128) shrink_registers<56>();
      if constexpr (kRows == 32) shrink_registers<48>();
      produce<kRows, true>(args);
    }
  }
}

}  // namespace

void launch_gemm_wgmma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape) {
  with_format(args.product.matrices.views[0].layout, [&]<class F>(F) {
    if constexpr (F::kCommon) {
      switch (tile_rows) {
        case 16: return launcher.launch(gemm_wgmma_kernel<16, F>, shape, args);
        case 32: return launcher.launch(gemm_wgmma_kernel<32, F>, shape, args);
        case 64: return launcher.launch(gemm_wgmma_kernel<64, F>, shape, args);
        default: return launcher.launch(gemm_wgmma_kernel<128, F>, shape, args);
      }
    }
  });
}

}  // namespace nibble::cuda
