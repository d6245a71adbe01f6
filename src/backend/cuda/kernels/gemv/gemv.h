#pragma once

#include "backend/cuda/kernels/gemm/products.h"

// The streaming product for a few rows, where nothing matters but reading the weights and starting soon.
//
// A block owns some whole tiles, so that no sum crosses blocks. It deals their units out evenly, and each warp streams
// its run of them through a ring of its own in shared memory. The rings are filled while the kernel before still runs.
namespace nibble::cuda {

inline constexpr int kMaxGemvWarps = 16;
inline constexpr int kMaxGemvSlots = 8;
inline constexpr int kGemvRowPadding = 8;  // elements; it puts the input's rows in different banks
// The units that a warp keeps on their way.
constexpr int gemv_depth(bool bulk) { return bulk ? 3 : 4; }
inline constexpr int kGemvInputAt = 2304;

// Memory would stand idle between kernels, so each brings pieces of the next one's weights into the L2 cache. They are
// spread evenly over the warps' runs, and within them, which leaves memory work to do throughout.
struct Lookahead {
  const std::byte* weights = nullptr;
  int run_bytes = 0;
  int share_bytes = 0;  // to bring of each run

  Lookahead() = default;
  Lookahead(std::span<const std::byte> next, int warps, int64_t most_bytes);

  constexpr const std::byte* run(int warp) const { return weights + int64_t{warp} * run_bytes; }
};

struct GemvWork {
  Product product;
  // A routed product has a pass for each row. Any other has one.
  JobBlocks first_block{};  // in a pass
};

// Shared memory holds a block's own bookkeeping, the input in bf16, each warp's sums for each tile, and the rings.
struct GemvLayout {
  int rows = 0;  // the most in a pass
  int input_at = 0;
  int sums_at = 0;
  int rings_at = 0;
};

// What a product asks of the GPU.
struct GemvPlan {
  GemvWork work;
  int rows = 0;  // in a pass
  int blocks = 0;
  int block_tiles = 0;  // of one matrix
  int input_bytes = 0;
  int sum_bytes = 0;
  bool small = false;  // it needs little of the bandwidth, and leaves room for the next kernel beside it
  bool large = false;
  int share_bytes = 0;  // of shared memory, which leaves room for what runs alongside

  GemvPlan(const GpuLimits& limits, const Product& product);

  GemvLayout layout(int input_at) const {
    return {rows, input_at, input_at + input_bytes, align_up(input_at + input_bytes + sum_bytes, 128)};
  }
};

struct GemvArgs {
  GemvWork work;
  GemvLayout layout;
  int ring_bytes = 0;
  Settled settled;
  Lookahead lookahead;
  bool small = false;
};

// Gives each job blocks in proportion to its tiles, and returns the most tiles of a matrix that a block then has.
int deal_blocks(const Matrices& matrices, int blocks, JobBlocks& first_block);

// The number of warps is even.
void hold_gemv(Launcher& launcher, const GemvArgs& args, const LaunchShape& shape);

}  // namespace nibble::cuda
