#include "backend/cuda/kernels/gemm/gemm_96.h"
#include "backend/cuda/kernels/wgmma.cuh"

// The kernel's header must find this instruction.
namespace nibble::cuda {

#define NIBBLE_LIST_96 NIBBLE_LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NIBBLE_SUMS_96(as, i) NIBBLE_SUMS_64(as, i), NIBBLE_SUMS_32(as, i + 8)
NIBBLE_WGMMAS(96, "%48", "%49", "%50", "%51", "%52", "%53")

}  // namespace nibble::cuda

#include "backend/cuda/kernels/gemm/gemm_wgmma.cuh"

namespace nibble::cuda {

void launch_gemm_96(Launcher& launcher, const GemmArgs& args, int /*tile_rows*/, const LaunchShape& shape) {
  with_format(args.product.matrices.views[0].layout, [&]<class F>(F) {
    if constexpr (F::kCommon && F::kCodes == CodeKind::int4) {
      launcher.launch(gemm_wgmma_kernel<96, ScaledReader<F>>, shape, args);
    }
  });
}

}  // namespace nibble::cuda
