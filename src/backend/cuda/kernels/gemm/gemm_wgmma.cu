#include "backend/cuda/kernels/gemm/gemm_wgmma.cuh"

// Hopper's product of bf16 rows with weights that are decoded to bf16.
namespace nibble::cuda {

void launch_gemm_wgmma(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape) {
  with_format(args.product.matrices.views[0].layout, [&]<class F>(F) {
    if constexpr (F::kCommon && has_96_row_tiles(F::kCodes)) {
      if (tile_rows == 96) return launcher.launch(gemm_wgmma_kernel<96, ScaledReader<F>>, shape, args);
    }
    if constexpr (F::kCommon) {
      switch (tile_rows) {
        case 16: return launcher.launch(gemm_wgmma_kernel<16, ScaledReader<F>>, shape, args);
        case 32: return launcher.launch(gemm_wgmma_kernel<32, ScaledReader<F>>, shape, args);
        case 64: return launcher.launch(gemm_wgmma_kernel<64, ScaledReader<F>>, shape, args);
        default: return launcher.launch(gemm_wgmma_kernel<128, ScaledReader<F>>, shape, args);
      }
    }
  });
}

}  // namespace nibble::cuda
