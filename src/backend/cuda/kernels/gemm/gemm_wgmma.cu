#include "backend/cuda/kernels/gemm/gemm_wgmma.cuh"

// Hopper's product of bf16 rows with weights that are decoded to bf16.
namespace nibble::cuda {
namespace {

template <class F>
struct Bf16Reader : ScaledReader<F> {
  using ScaledReader<F>::ScaledReader;
  using Sum = float;
  static constexpr int kSteps = F::kSteps;
  static constexpr bool kScalesSums = false;

  template <class Sums>
  __device__ __forceinline__ static void multiply(Sums& sums, const uint32_t (&a)[4], uint64_t b) {
    wgmma(sums, a, b);
  }
};

}  // namespace

void launch_gemm_wgmma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape) {
  with_format(args.product.matrices.views[0].layout, [&]<class F>(F) {
    if constexpr (F::kCommon) {
      switch (tile_rows) {
        case 16: return launcher.launch(gemm_wgmma_kernel<16, Bf16Reader<F>>, shape, args);
        case 32: return launcher.launch(gemm_wgmma_kernel<32, Bf16Reader<F>>, shape, args);
        case 64: return launcher.launch(gemm_wgmma_kernel<64, Bf16Reader<F>>, shape, args);
        default: return launcher.launch(gemm_wgmma_kernel<128, Bf16Reader<F>>, shape, args);
      }
    }
  });
}

}  // namespace nibble::cuda
