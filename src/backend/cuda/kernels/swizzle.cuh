#pragma once

#include "backend/cuda/kernels/common.cuh"

// Rows of bf16 values in shared memory, as operands of the tensor cores. Their length is a multiple of 64.
namespace nibble::cuda {

// Where a chunk of a row lies. Swizzling puts the same chunk of eight rows in different banks. With
// kPanelBytes, the rows are cut into panels of 64 that lie so far apart.
template <int kRowDims, int kPanelBytes = 0>
constexpr int chunk_offset(int row, int chunk) {
  if (kPanelBytes != 0) return chunk / 8 * kPanelBytes + row * kLineBytes + (chunk % 8 ^ row % 8) * kChunkBytes;
  return row * kRowDims * 2 + (chunk ^ row % 8) * kChunkBytes;
}

template <int kRowDims>
constexpr int element_offset(int row, int dim) {
  return chunk_offset<kRowDims>(row, dim / 8) + dim % 8 * 2;
}

// Each of these takes 16 rows from a shared address, and their 16 columns of `step`.

// As the A operand.
template <int kRowDims>
__device__ __forceinline__ void load_left(uint32_t (&a)[4], uint32_t rows, int step) {
  const int lane = lane_index();
  load_matrices(a, rows + chunk_offset<kRowDims>(lane % 16, step % 4 * 2 + lane / 16) + step / 4 * kLineBytes);
}

// As two B operands, for sums along the rows: the first eight rows, and the rest.
template <int kRowDims>
__device__ __forceinline__ void load_right(uint32_t (&b)[4], uint32_t rows, int step) {
  const int lane = lane_index();
  load_matrices(
      b, rows + chunk_offset<kRowDims>(lane / 16 * 8 + lane % 8, step % 4 * 2 + lane / 8 % 2) + step / 4 * kLineBytes);
}

// As two B operands, for sums down the columns: the first eight columns, and the rest.
template <int kRowDims>
__device__ __forceinline__ void load_right_transposed(uint32_t (&b)[4], uint32_t rows, int step) {
  const int lane = lane_index();
  load_matrices_transposed(b,
                           rows + chunk_offset<kRowDims>(lane % 16, step % 4 * 2 + lane / 16) + step / 4 * kLineBytes);
}

// sums[16, 16] += a[16, 16] b[16, 16], each half of the sums having eight columns.
__device__ __forceinline__ void mma_square(float (&low)[4], float (&high)[4], const uint32_t (&a)[4],
                                           const uint32_t (&b)[4]) {
  mma(low, a, b[0], b[1]);
  mma(high, a, b[2], b[3]);
}

// Makes such sums the next product's A operand.
__device__ __forceinline__ void pack_left(uint32_t (&a)[4], const float (&low)[4], const float (&high)[4]) {
  a[0] = pack_bf16(low[0], low[1]);
  a[1] = pack_bf16(low[2], low[3]);
  a[2] = pack_bf16(high[0], high[1]);
  a[3] = pack_bf16(high[2], high[3]);
}

}  // namespace nibble::cuda
