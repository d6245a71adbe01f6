#pragma once

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/moe/routing.h"

// From the outputs of a token's experts to its own.
namespace nibble::cuda {

// For eight columns.
__device__ __forceinline__ void sum_experts_at(const ExpertSum& sum, int token, int col) {
  Octet total = sum.accumulate ? Octet::load(sum.output, token, col) : Octet{};
  const bool has_shared = sum.shared.data != nullptr;
  const Octet shared = has_shared ? Octet::from_floats(sum.shared.at(token, col)) : Octet{};
  const float shared_logit = has_shared ? as<float>(sum.shared_logits.at(token, 0)) : 0;
#pragma unroll 8
  for (int row = token * sum.top_k; row < (token + 1) * sum.top_k; ++row) {
    // Loading even a row that was not written keeps the loads independent.
    const Octet part = Octet::load(sum.expert_outputs, row, col);
    const float weight = sum.weight_of_row == nullptr ? 1 : sum.weight_of_row[row];
    const bool present = sum.expert_of_row[row] >= 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) total.values[i] += present ? weight * part.values[i] : 0;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    total.values[i] += times_sigmoid(1, shared_logit) * shared.values[i];
  }
  if (col + 8 <= sum.width) return total.store(sum.output, token, col);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (col + i < sum.width) store(sum.output, token, col + i, total.values[i]);
  }
}

}  // namespace nibble::cuda
