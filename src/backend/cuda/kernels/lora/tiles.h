#pragma once

#include <cstdint>

#include "models/blocks.h"

// A step's rows, grouped by their LoRA adapters.
namespace nibble::cuda {

inline constexpr int kLoraTileRows = 16;

// Rows of a step that have the same adapter, or none. The last is repeated to fill the list.
struct LoraTile {
  int32_t slot = kAbsent;
  int32_t count = 0;
  int32_t rows[kLoraTileRows] = {};
};

// The most tiles that so many rows can make, in so many groups.
constexpr int most_lora_tiles(int rows, int groups) { return (rows - groups) / kLoraTileRows + groups; }

struct LoraStep {
  const int32_t* slot_of_row = nullptr;
  const LoraTile* tiles = nullptr;
  int tile_count = 0;  // 0 in a step without adapters
};

}  // namespace nibble::cuda
