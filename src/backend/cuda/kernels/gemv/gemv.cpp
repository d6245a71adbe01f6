#include "backend/cuda/kernels/gemv/gemv.h"

#include <algorithm>

namespace nibble::cuda {
namespace {

constexpr int kMaxBlockTiles = 32;
constexpr int kMinWarps = 4;
constexpr int kMinSlots = 2;
constexpr int64_t kMaxSmallBytes = 8 << 20;
constexpr int64_t kMinLargeBytes = 48 << 20;
constexpr int64_t kLookaheadBytes = 6 << 20;

struct Rings {
  int warps = 0;  // none if the product does not fit
  int bytes = 0;
};

Rings fit_rings(const GpuLimits& limits, const GemvPlan& plan) {
  const int rings_at = plan.layout(kGemvInputAt).rings_at;
  const int unit_bytes = plan.work.product.matrices.views[0].layout.bytes;
  // Deeper rings are slower on Hopper, where the input then waits behind them.
  const int wanted_slots = (plan.share_bytes - rings_at) / kMaxGemvWarps / unit_bytes;
  const int most_slots = limits.hopper ? std::clamp(wanted_slots, kMinSlots, kMaxGemvSlots) : gemv_depth(false);
  for (int warps = kMaxGemvWarps; warps >= kMinWarps; warps /= 2) {
    const int slots = std::min((limits.block_shared_bytes - rings_at) / warps / unit_bytes, most_slots);
    if (slots >= kMinSlots) return {warps, slots * unit_bytes};
  }
  return {};
}

}  // namespace

Lookahead::Lookahead(std::span<const std::byte> next, int warps, int64_t most_bytes)
    : weights(next.data()),
      run_bytes(static_cast<int>(std::ssize(next) / warps / 128 * 128)),
      share_bytes(std::min(run_bytes, static_cast<int>(most_bytes / warps / 128 * 128))) {}

GemvPlan::GemvPlan(const GpuLimits& limits, const Product& product) : work{product} {
  const Matrices& matrices = product.matrices;
  const MatrixView& matrix = matrices.views[0];
  const int passes = matrices.routed() ? product.rows : 1;
  int tiles = 0;
  for (int index = 0; index < matrices.count; ++index) tiles += matrices.views[index].tiles();
  const int64_t pass_bytes = int64_t{tiles} * matrix.units_per_tile() * matrix.layout.bytes;
  const int wave = std::max(limits.multiprocessors / passes, 1);
  rows = product.rows / passes;
  block_tiles = deal_blocks(matrices, wave * divide_up(tiles, wave * kMaxBlockTiles), work.first_block);
  blocks = work.first_block[matrices.jobs()] * passes;
  input_bytes = rows * (matrix.cols + kGemvRowPadding) * 2;
  sum_bytes = (block_tiles * (matrices.paired ? 2 : 1) + kMaxGemvWarps) * rows * kTileRows * 4;
  small = limits.hopper && (4 * blocks <= limits.multiprocessors || pass_bytes * passes <= kMaxSmallBytes);
  large = pass_bytes * passes >= kMinLargeBytes;
  // A third is for attention, or a small product. Neither follows a large one.
  const int sixths = small ? 2 : large ? 5 : 4;
  share_bytes = limits.block_shared_bytes * sixths / 6 - 1024;
}

int deal_blocks(const Matrices& matrices, int blocks, JobBlocks& first_block) {
  const int jobs = matrices.jobs();
  int total = 0;
  for (int job = 0; job < jobs; ++job) total += matrices.views[job].tiles();
  blocks = std::max(blocks, jobs);
  // Rounding may ask for a few more blocks than there are, and a second wave would double the time.
  for (int tiles = divide_up(total, blocks);; ++tiles) {
    for (int job = 0; job < jobs; ++job) {
      first_block[job + 1] = first_block[job] + divide_up(matrices.views[job].tiles(), tiles);
    }
    if (first_block[jobs] <= blocks) return tiles;
  }
}

bool gemv_fits(const GpuLimits& limits, const Product& product) {
  if (product.rows > kMaxGemvRows) return false;
  const GemvPlan plan(limits, product);
  // Past four rows the GEMM is nearly as quick, and is ahead if the input crowds the rings out.
  const int least_warps = plan.rows > 4 ? kMaxGemvWarps : kMinWarps;
  const bool crowded = plan.rows > 4 && 10 * plan.input_bytes > 7 * limits.block_shared_bytes;
  return !crowded && fit_rings(limits, plan).warps >= least_warps;
}

void multiply_gemv(Launcher& launcher, const Product& product, Settled settled, std::span<const std::byte> next) {
  const GpuLimits& limits = launcher.limits();
  const GemvPlan plan(limits, product);
  const Rings rings = fit_rings(limits, plan);
  const GemvArgs args{.work = plan.work,
                      .layout = plan.layout(kGemvInputAt),
                      .ring_bytes = rings.bytes,
                      .settled = settled,
                      .lookahead = {next, plan.blocks * rings.warps, kLookaheadBytes},
                      .small = plan.small};
  const LaunchShape shape{dim3(plan.blocks), rings.warps * kWarpLanes,
                          args.layout.rings_at + rings.warps * rings.bytes};
  launcher.release();
  hold_gemv(launcher, args, plan.small ? shape : spread_out(limits, shape));
}

}  // namespace nibble::cuda
