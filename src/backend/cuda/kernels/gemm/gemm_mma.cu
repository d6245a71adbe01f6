#include "backend/cuda/kernels/gemm/gemm_mma.cuh"

// The product of bf16 rows with weights that are decoded to bf16, for any mixture of layouts.
namespace nibble::cuda {
namespace {

template <int kRows>
__global__ void __launch_bounds__(kGemmThreads, 1) gemm_mma_kernel(const __grid_constant__ GemmArgs args) {
  run_mma_gemm<kRows, float>(args, [](const ItemWeights& weights, StageCursor& cursor, GemmSums<kRows>& sums) {
    with_format(weights.layout, [&]<class F>(F) { multiply_by_mma<kRows, ScaledReader<F>>(weights, cursor, sums); });
  });
}

// Weights that need no decoding leave registers for twice the rows, which halves their traffic from the L2 cache.
__global__ void __launch_bounds__(kGemmThreads, 1) gemm_mma_bf16_kernel(const __grid_constant__ GemmArgs args) {
  constexpr int kRows = 128;
  run_mma_gemm<kRows, float>(args, [](const ItemWeights& weights, StageCursor& cursor, GemmSums<kRows>& sums) {
    multiply_by_mma<kRows, ScaledReader<Format<CodeKind::bf16, 1>>>(weights, cursor, sums);
  });
}

}  // namespace

void launch_gemm_mma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape) {
  launcher.launch(tile_rows == 16   ? gemm_mma_kernel<16>
                  : tile_rows == 32 ? gemm_mma_kernel<32>
                  : tile_rows == 64 ? gemm_mma_kernel<64>
                                    : gemm_mma_bf16_kernel,
                  shape, args);
}

}  // namespace nibble::cuda
