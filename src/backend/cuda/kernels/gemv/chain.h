#pragma once

#include "backend/cuda/kernels/gemv/gemv.h"
#include "backend/cuda/kernels/lora/chained.h"

// The persistent decode kernel. It runs the one-row products from one attention to the next, its links, so that their
// weights stream without a break. Its blocks wait for each other between links, and go on loading meanwhile.
namespace nibble::cuda {

inline constexpr int kMaxChainLinks = 4;
inline constexpr int kMaxChainTiles = 16;  // of one matrix in a block
inline constexpr int kChainWarps = 8;      // that multiply
inline constexpr int kChainLoaders = 4;
inline constexpr int kMaxChainSlots = 48;
inline constexpr int kChainUnitsAtOnce = 2;
constexpr int chain_piece_units(CodeKind codes) { return code_bits(codes) == 4 ? 4 : 2; }
inline constexpr int kChainInputAt = 14720;

struct ChainLink {
  Product product;
  ChainedLora lora;
};

struct ChainArgs {
  GemvLayout layout;
  Lookahead lookahead;
  uint32_t* arrivals = nullptr;  // a counter for each link, zero between kernels
  int unit_bytes = 0;
  int slots = 0;
  int count = 0;
  std::array<GemvWork, kMaxChainLinks> links;
  std::array<ChainedLora, kMaxChainLinks> loras;
};

// Takes the place of the launch that is held, which is that of all the links but the last. False if they do not
// suit a chain. `next` is as for a gemv.
bool multiply_chain(Launcher& launcher, std::span<const ChainLink> links, uint32_t* counters,
                    std::span<const std::byte> next);

void hold_chain(Launcher& launcher, const ChainArgs& args, const LaunchShape& shape);

}  // namespace nibble::cuda
