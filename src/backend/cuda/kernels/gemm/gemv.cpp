#include "backend/cuda/kernels/gemm/gemv.h"

#include <algorithm>

namespace nibble::cuda {
namespace {

constexpr int kMaxBlockTiles = 32;
constexpr int kMinWarps = 4;
constexpr int kMinSlots = 2;
constexpr int64_t kMaxSmallBytes = 8 << 20;
constexpr int64_t kMinLargeBytes = 48 << 20;
constexpr int64_t kLookaheadBytes = 6 << 20;

int pass_rows(const Product& product) { return product.matrices.routed() ? 1 : product.rows; }

struct GemvPlan {
  GemvArgs args;
  LaunchShape shape;  // without threads if the product does not fit
};

GemvPlan plan_gemv(const GpuLimits& limits, const Product& product) {
  const Matrices& matrices = product.matrices;
  const MatrixView& matrix = matrices.views[0];
  GemvArgs args{.product = product, .passes = matrices.routed() ? product.rows : 1, .rows = pass_rows(product)};
  int tiles = 0;
  for (int index = 0; index < matrices.count; ++index) tiles += matrices.views[index].tiles();
  const int wave = std::max(limits.multiprocessors / args.passes, 1);
  const int block_tiles = deal_blocks(matrices, wave * divide_up(tiles, wave * kMaxBlockTiles), args.first_block) *
                          (matrices.paired ? 2 : 1);

  args.sums_at = kGemvInputAt + args.rows * (matrix.cols + kGemvRowPadding) * 2;
  args.rings_at = align_up(args.sums_at + (block_tiles + kMaxGemvWarps) * args.rows * kTileRows * 4, 128);
  const int blocks = args.first_block[matrices.jobs()] * args.passes;
  args.bulk = limits.hopper;
  // Deeper rings measured slower on Hopper, where the input then waits behind them.
  const int unit_bytes = matrix.layout.bytes;
  const int64_t bytes = int64_t{tiles} * args.passes * matrix.units_per_tile() * unit_bytes;
  args.small = limits.hopper && (4 * blocks <= limits.multiprocessors || bytes <= kMaxSmallBytes);
  // A third of the memory is for what runs alongside: attention, or a small product. Neither follows a large one.
  const int sixths = args.small ? 2 : bytes < kMinLargeBytes ? 4 : 5;
  const int share_bytes = limits.block_shared_bytes * sixths / 6 - 1024;
  const int wanted_slots = (share_bytes - args.rings_at) / kMaxGemvWarps / unit_bytes;
  const int most_slots = limits.hopper ? std::clamp(wanted_slots, kMinSlots, kMaxGemvSlots) : gemv_depth(false);
  for (int warps = kMaxGemvWarps; warps >= kMinWarps; warps /= 2) {
    const int slots = std::min((limits.block_shared_bytes - args.rings_at) / warps / unit_bytes, most_slots);
    if (slots < kMinSlots) continue;
    args.ring_bytes = slots * unit_bytes;
    return {args, {dim3(blocks), warps * kWarpLanes, args.rings_at + warps * args.ring_bytes}};
  }
  return {};
}

}  // namespace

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
  return pass_rows(product) <= kMaxGemvRows && plan_gemv(limits, product).shape.threads != 0;
}

void multiply_gemv(Launcher& launcher, const Product& product, Settled settled, std::span<const std::byte> next) {
  GemvPlan plan = plan_gemv(launcher.limits(), product);
  plan.args.settled = settled;
  const int warps = static_cast<int>(plan.shape.blocks.x) * plan.shape.threads / kWarpLanes;
  const auto share = [&](int64_t bytes) { return bytes / warps / 128 * 128; };
  plan.args.lookahead = {next.data(), share(std::ssize(next)),
                         static_cast<int>(share(std::min<int64_t>(std::ssize(next), kLookaheadBytes)))};
  launch_gemv(launcher, plan.args, plan.args.small ? plan.shape : spread_out(launcher.limits(), plan.shape));
}

}  // namespace nibble::cuda
