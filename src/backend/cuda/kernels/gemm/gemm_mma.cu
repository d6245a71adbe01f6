#include "backend/cuda/kernels/gemm/gemm_consumer.cuh"
#include "backend/cuda/kernels/gemm/gemm_producer.cuh"

// The product for many rows, on any GPU from Ampere on, and for any mixture of layouts.
namespace nibble::cuda {
namespace {

template <int kRows, class F>
__device__ __forceinline__ void multiply_stages(const ItemWeights& weights, StageCursor& cursor,
                                                GemmSums<kRows>& sums) {
  // One load brings both halves of a step for 16 rows.
  const int lane = lane_index();
  const int lane_at = (lane / 16 * 8 + lane % 8) * kPanelRowBytes + (lane / 8 % 2 ^ lane % 8) * kChunkBytes;
#pragma unroll 1
  for (int stage = 0; stage < weights.stages; ++stage, cursor.advance()) {
    cursor.await_full();
    ScaledReader<F> readers[2] = {{cursor, weights, 0}, {cursor, weights, 1}};
    const uint32_t input = shared_address(cursor.input());
#pragma unroll
    for (int step = 0; step < F::kSteps; ++step) {
      uint32_t a[2][4];
      readers[0].read_step(step, a[0]);
      readers[1].read_step(step, a[1]);
      const int offset = step_offset<kRows>(step);
      const uint32_t step_input =
          input + (lane_at ^ offset % kPanelRowBytes) + offset / kPanelRowBytes * kPanelRowBytes;
#pragma unroll
      for (int group = 0; group < kRows / 8; group += 2) {
        uint32_t b[4];
        load_matrices(b, step_input + group * 8 * kPanelRowBytes);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          mma(sums[half][group], a[half], b[0], b[1]);
          mma(sums[half][group + 1], a[half], b[2], b[3]);
        }
      }
    }
    __syncwarp();
    arrive_if(lane == 0, cursor.free_barrier());
  }
}

template <int kRows>
__global__ void __launch_bounds__(kGemmThreads, 1) gemm_mma_kernel(const __grid_constant__ GemmArgs args) {
  begin_gemm(args);
  __syncthreads();
  if (warp_index() < kGemmConsumerWarps) {
    consume<kRows>(args, [](const ItemWeights& weights, StageCursor& cursor, GemmSums<kRows>& sums) {
      with_format(weights.layout, [&]<class F>(F) { multiply_stages<kRows, F>(weights, cursor, sums); });
    });
  } else {
    produce<kRows, false>(args);
  }
}

}  // namespace

void launch_gemm_mma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape) {
  launcher.launch(tile_rows == 16   ? gemm_mma_kernel<16>
                  : tile_rows == 32 ? gemm_mma_kernel<32>
                                    : gemm_mma_kernel<64>,
                  shape, args);
}

}  // namespace nibble::cuda
