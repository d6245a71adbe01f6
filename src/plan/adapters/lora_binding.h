#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/lora_config.h"
#include "checkpoint/tensor.h"
#include "models/model_spec.h"

namespace nibble {

// A view of a tensor, in which rank k has input or output i at first + k * rank_step + i * step.
struct LoraFactor {
  const Tensor* tensor = nullptr;
  int64_t first = 0;
  int64_t rank_step = 0;
  int64_t step = 0;
};

// A matrix gains scale * B A.
struct LoraPair {
  LoraFactor a;
  LoraFactor b;
  int rank = 0;  // 0 for an expert that has none
  float scale = 0;
};

// By MatrixId, and then by expert. A matrix that is not adapted has none.
using LoraBinding = std::vector<std::vector<LoraPair>>;

// By MatrixId. Tables of tokens, the head, and what latent attention absorbs take no adapter.
std::vector<bool> adaptable_matrices(const ModelSpec& spec);

// Every tensor must be one of a pair that fits a matrix. Anything else is a problem.
LoraBinding bind_lora(std::span<const Tensor> tensors, const LoraConfig& config, const ModelSpec& spec,
                      std::string_view prefix, Findings& findings);

}  // namespace nibble
