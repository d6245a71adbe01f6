#pragma once

#include "backend/cuda/kernels/gemm/products.h"
#include "plan/program/adapter_layout.h"

// LoRA inside the persistent decode kernel, where a kernel of its own would break the chain.
namespace nibble::cuda {

// The adapter of one link.
struct ChainedLora {
  static constexpr int kPartCols = 2048;  // of a row of A, which one block takes
  static constexpr int kMaxParts = 16;
  // Each 16 ranks cost the link a trip to memory.
  static constexpr int kMaxRank = 64;
  // No sum has these bits, as the GPU's own NaN has no sign.
  static constexpr uint32_t kUnwritten = 0xFFFFFFFF;

  std::array<LoraFactors, kMaxSiblings> factors;  // of each of the link's matrices
  int count = 0;
  int rank = 0;  // the highest, or 0 if the link has no adapter
  int parts = 0;
  bool float32_input = false;
  const std::byte* input = nullptr;
  const float* norm_weight = nullptr;
  const int32_t* slot = nullptr;
  const std::byte* slots = nullptr;
  int64_t slot_bytes = 0;
  uint32_t* lows = nullptr;  // the parts of A x: [matrix][rank][part], all kUnwritten when the step begins

  constexpr int items() const { return count * rank * parts; }
};

}  // namespace nibble::cuda
