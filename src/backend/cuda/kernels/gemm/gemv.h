#pragma once

#include "backend/cuda/kernels/gemm/products.h"

// The streaming product for a few rows, where nothing matters but reading the weights and starting soon.
//
// A block owns some whole tiles, so that no sum crosses blocks. It deals their units out evenly, and each warp streams
// its run of them through a ring of its own in shared memory. The rings are filled while the kernel before still runs.
namespace nibble::cuda {

inline constexpr int kMaxGemvRows = 4;
inline constexpr int kMaxGemvWarps = 16;
inline constexpr int kMaxGemvSlots = 8;
inline constexpr int kGemvRowPadding = 8;  // elements; it puts the input's rows in different banks
// The units that a warp keeps on their way.
constexpr int gemv_depth(bool bulk) { return bulk ? 3 : 4; }
// Shared memory holds a block's own bookkeeping, the input in bf16, each warp's sums for each tile, and the rings.
inline constexpr int kGemvInputAt = 2048;

// Memory would stand idle between two kernels, so a warp that is done brings a piece of the next one's weights into the
// L2 cache. The pieces are spread evenly, which leaves memory work to do throughout that one.
struct Lookahead {
  const std::byte* weights = nullptr;
  int64_t stride = 0;
  int piece_bytes = 0;
};

struct GemvArgs {
  Product product;
  // A routed product has a pass for each row, and any other has one.
  int passes = 0;
  int rows = 0;             // in a pass
  JobBlocks first_block{};  // likewise
  Settled settled;
  Lookahead lookahead;
  int sums_at = 0;
  int rings_at = 0;
  int ring_bytes = 0;
  bool bulk = false;
  bool small = false;  // it needs little of the bandwidth, and leaves room for the next kernel beside it
};

// Gives each job blocks in proportion to its tiles, and returns the most tiles of a matrix that a block then has.
int deal_blocks(const Matrices& matrices, int blocks, JobBlocks& first_block);

// The number of warps is even.
void launch_gemv(Launcher& launcher, const GemvArgs& args, const LaunchShape& shape);

}  // namespace nibble::cuda
