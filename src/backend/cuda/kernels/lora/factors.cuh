#pragma once

#include "backend/cuda/kernels/gemm/product_io.cuh"
#include "backend/cuda/kernels/lora/lora.h"

// What LoRA's fast kernels share.
namespace nibble::cuda {

// Hands on the rows with a constant type, so that no branch keeps their loads apart.
template <class Body>
__device__ __forceinline__ void with_type(const Rows& rows, const Body& body) {
  if (rows.float32) {
    body(Rows{rows.data, rows.stride, true});
  } else {
    body(Rows{rows.data, rows.stride, false});
  }
}

// Brings the slot's factors for later products into the L2 cache. Each of so many blocks takes a share.
__device__ __forceinline__ void prefetch_ahead(const LoraProduct& product, const uint16_t* slot, int block,
                                               int blocks) {
  const std::byte* first = reinterpret_cast<const std::byte*>(slot) + product.ahead_offset;
#pragma unroll 1
  for (int at = (block * block_threads() + thread_index()) * kLineBytes; at < product.ahead_bytes;
       at += blocks * block_threads() * kLineBytes) {
    prefetch_line(first + at);
  }
}

}  // namespace nibble::cuda
