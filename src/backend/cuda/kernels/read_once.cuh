#pragma once

#include "backend/cuda/kernels/common.cuh"

// Copies of what is read once. The L2 cache drops those first, and so keeps the activations and the code.
namespace nibble::cuda {

// ptxas 13.0 makes an illegal instruction of a copy that has a cache policy, if it finds a uniform term in the shared
// address. A shuffle hides any. The whole warp takes part.
struct OpaqueAddress {
  uint32_t value;

  __device__ __forceinline__ explicit OpaqueAddress(uint32_t address)
      : value(__shfl_sync(kAllLanes, address, lane_index())) {}
};

// As copy_chunk(). `offset` must be a constant.
__device__ __forceinline__ void copy_chunk_once(OpaqueAddress to, int offset, const std::byte* from,
                                                int bytes = kChunkBytes) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to.value + offset),
               "l"(from + offset), "r"(bytes), "l"(cache_policy(true))
               : "memory");
}

}  // namespace nibble::cuda
