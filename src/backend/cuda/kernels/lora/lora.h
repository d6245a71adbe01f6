#pragma once

#include "backend/cuda/kernels/gemm/products.h"
#include "backend/cuda/kernels/lora/tiles.h"
#include "plan/program/adapter_layout.h"

// What LoRA adapters add to a product that has just been launched. A shrinks each row to the rank, and B expands it.
namespace nibble::cuda {

// A matrix's factors, or those of every expert and a bound on their sizes.
struct LoraOperand {
  LoraFactors factors;
  const LoraFactors* by_expert = nullptr;

  constexpr const LoraFactors& of(int expert) const { return by_expert == nullptr ? factors : by_expert[expert]; }
};

struct LoraProduct {
  std::array<LoraOperand, kMaxSiblings> operands;
  std::array<int, kMaxSiblings> first_col{};  // in the sums
  int count = 0;
  bool paired = false;  // they are a gate and its value
  ProductInput input;
  Rows sums;  // of the product. They are added to in place, unless they are a pair's
  ProductOutput output;
  int rows = 0;
  const int32_t* expert_of_row = nullptr;
  int choices = 1;  // rows for each of the step's
  LoraStep step;
  const std::byte* slots = nullptr;
  int64_t slot_bytes = 0;

  constexpr bool routed() const { return expert_of_row != nullptr; }
  constexpr int jobs() const { return paired ? 1 : count; }
  constexpr int max_rank() const {
    int rank = 0;
    for (int index = 0; index < count; ++index) rank = std::max(rank, operands[index].factors.rank);
    return rank;
  }
};

// In float32. `lows` has room for max_rank() values of each row and operand.
void add_lora_plain(Launcher& launcher, const LoraProduct& product, float* lows);

// How the fast kernel cuts a product. Each row of a routed one is a tile.
struct LoraPlan {
  int tiles = 0;
  int tile_rows = 0;
  int rank_tiles = 0;
  int splits = 0;           // of the inputs
  int shrink_blocks = 0;    // for each tile
  JobBlocks first_block{};  // likewise, of those that expand
  int block_cols = 0;

  LoraPlan(const GpuLimits& limits, const LoraProduct& product);

  int64_t partial_bytes() const;
};

// `counters` has a zero for each tile. `settled` says that the product has waited for the input and the routing.
void add_lora(Launcher& launcher, const LoraProduct& product, const LoraPlan& plan, float* partials, uint32_t* counters,
              bool settled);

}  // namespace nibble::cuda
