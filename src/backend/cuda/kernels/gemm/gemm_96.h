#pragma once

#include "backend/cuda/kernels/gemm/gemm.h"

// Hopper's product in tiles of 96 rows. A tile that is mostly padding takes as long as a full one, which counts when
// there are only a few: a short prompt, or an image's tokens.
namespace nibble::cuda {

// Whether as few of them cover the rows as of the highest. Only int4 is worth the time that they take to compile.
constexpr bool suits_96_rows(const Product& product) {
  return !product.matrices.routed() && product.matrices.views[0].layout.codes == CodeKind::int4 &&
         divide_up(product.rows, 96) == divide_up(product.rows, 128);
}

void launch_gemm_96(Launcher& launcher, const GemmArgs& args, int tile_rows, const LaunchShape& shape);

}  // namespace nibble::cuda
