#include "backend/cuda/kernels/launcher.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"

namespace nibble::cuda {

void check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // or it would be reported again by the next call
  fail("CUDA failed while {}: {}", doing, cudaGetErrorString(result));
}

LaunchShape spread_out(const GpuLimits& limits, LaunchShape shape) {
  if (limits.hopper && static_cast<int>(shape.blocks.x) <= limits.multiprocessors) {
    shape.shared_bytes = std::max(shape.shared_bytes, limits.block_shared_bytes / 2 + 512);
  }
  return shape;
}

void Launcher::release() {
  if (auto held = std::exchange(held_, std::nullopt)) launch_untyped(held->kernel, held->shape, held->args.data());
}

void Launcher::launch_untyped(const void* kernel, const LaunchShape& shape, void* args) {
  if (shape.blocks.x == 0 || shape.blocks.y == 0 || shape.blocks.z == 0) return;
  if (configured_.insert(kernel).second) configure(kernel);
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeCooperative;
  attributes[0].val.cooperative = shape.together ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = stream_,
                                  .attrs = attributes.data(),
                                  .numAttrs = limits_.hopper ? 2U : 1U};
  check(cudaLaunchKernelExC(&config, kernel, &args), "launching a kernel");
  ++launches_;
}

void Launcher::configure(const void* kernel) {
  constexpr const char* kDoing = "preparing a kernel";
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), kDoing);
  const int dynamic_bytes = limits_.block_shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes), kDoing);
  // Kernels can share a multiprocessor only if they agree on how it divides its memory.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        kDoing);
}

}  // namespace nibble::cuda
