#pragma once

#include "backend/cuda/kernels/gemm/dequantize.cuh"
#include "backend/cuda/kernels/gemm/products.h"

// The two ends of a product, which all its kernels share.
namespace nibble::cuda {

__device__ __forceinline__ int job_of_block(const JobBlocks& first_block, int jobs, int block) {
  int job = 0;
  while (job + 1 < jobs && block >= first_block[job + 1]) ++job;
  return job;
}

// Eight columns of an input row, times the norm's weight. Adds the squares of the values read to `squares`.
__device__ __forceinline__ Octet read_columns(const ProductInput& input, const int32_t* order, int width, int row,
                                              int col, float& squares) {
  Octet octet;
  if (order == nullptr && col + 8 <= width) {
    octet = Octet::load(input.rows, row, col);
    const Octet weights =
        input.norm.weight == nullptr ? Octet{{1, 1, 1, 1, 1, 1, 1, 1}} : Octet::from_floats(input.norm.weight + col);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares += octet.values[i] * octet.values[i];
      octet.values[i] *= weights.values[i];
    }
    return octet;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int source = order == nullptr ? col + i : order[col + i];
    const bool present = source >= 0 && source < width;
    const float value = present ? load(input.rows, row, source) : 0;
    squares += value * value;
    octet.values[i] = present ? value * norm_weight(input.norm, source) : 0;
  }
  return octet;
}

__device__ __forceinline__ float row_factor(const ProductOutput& output, int row) {
  return output.row_factors == nullptr ? 1 : output.row_factors[row];
}

__device__ __forceinline__ float bias_at(const MatrixView& matrix, int matrix_row) {
  return matrix.bias == nullptr ? 0 : matrix.bias[matrix_row];
}

// Each element has one writer. An atomic add is used only because it need not wait for the old value.
__device__ __forceinline__ void emit(const ProductOutput& output, int row, int col, float value) {
  if (output.mode == OutputMode::accumulate) {
    return add_to(&as<float>(output.rows.at(row, col)), value);
  }
  if (output.mode == OutputMode::gate) value = activate(output.gating, load(output.rows, row, col), value);
  store(output.rows, row, col, value);
}

}  // namespace nibble::cuda
