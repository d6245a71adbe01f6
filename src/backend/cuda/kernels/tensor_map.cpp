#include "backend/cuda/kernels/tensor_map.h"

#include <cuda.h>
#include <dlfcn.h>

#include <bit>

#include "base/error.h"

namespace nibble::cuda {

TensorMap map_panels(const PagedRows& source, int panel_rows) {
  // The runtime has loaded the driver by now. Linking to it would keep the module from opening where there is none.
  static const auto kEncode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  const std::array size = {static_cast<cuuint64_t>(source.width), static_cast<cuuint64_t>(source.rows),
                           static_cast<cuuint64_t>(source.pages)};
  const cuuint64_t row_bytes = cuuint64_t{2} * source.row_stride;
  const std::array strides = {row_bytes,
                              source.pages == 1 ? row_bytes * source.rows : cuuint64_t{2} * source.page_stride};
  const std::array<cuuint32_t, 3> box = {kPanelCols, static_cast<cuuint32_t>(panel_rows), 1};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  CUtensorMap map{};
  const CUresult result =
      kEncode == nullptr ? CUDA_ERROR_NOT_FOUND
                         : kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, source.data, size.data(), strides.data(),
                                   box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    fail("the NVIDIA driver could not make a tensor map (error {})", static_cast<int>(result));
  }
  return std::bit_cast<TensorMap>(map);
}

}  // namespace nibble::cuda
