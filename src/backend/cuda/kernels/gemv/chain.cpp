#include "backend/cuda/kernels/gemv/chain.h"

#include <algorithm>

#include "backend/cuda/kernels/gemm/formats.h"

namespace nibble::cuda {
namespace {

constexpr int64_t kChainLookaheadBytes = 10 << 20;

bool suits_chain(const GpuLimits& limits, const GemvPlan& plan, const UnitLayout& layout) {
  const Matrices& matrices = plan.work.product.matrices;
  return plan.rows == 1 && !matrices.routed() && !plan.small && plan.blocks <= limits.multiprocessors &&
         plan.block_tiles <= kMaxChainTiles && matrices.views[0].layout == layout &&
         matrices.views[0].units_per_tile() % kChainUnitsAtOnce == 0;
}

}  // namespace

bool multiply_chain(Launcher& launcher, std::span<const ChainLink> links, uint32_t* counters,
                    std::span<const std::byte> next) {
  const GpuLimits& limits = launcher.limits();
  const UnitLayout& layout = links[0].product.matrices.views[0].layout;
  if (!limits.hopper || !is_common(layout) || links.size() > kMaxChainLinks) return false;
  ChainArgs args{.arrivals = counters, .unit_bytes = layout.bytes};
  GemvPlan all(limits, links.back().product);
  for (const auto& [product, lora] : links) {
    const GemvPlan plan(limits, product);
    // A chain starts more slowly than a gemv, unless the first link's weights are there before its input.
    if (!suits_chain(limits, plan, layout) || (args.count == 0 && plan.large)) return false;
    args.loras[args.count] = lora;
    args.links[args.count++] = plan.work;
    all.blocks = std::max(all.blocks, plan.blocks);
    all.input_bytes = std::max(all.input_bytes, plan.input_bytes);
    all.sum_bytes = std::max(all.sum_bytes, plan.sum_bytes);
  }
  args.layout = all.layout(kChainInputAt);
  const int piece_bytes = chain_piece_units(layout.codes) * layout.bytes;
  const int rounds = std::min((all.share_bytes - args.layout.rings_at) / piece_bytes, kMaxChainSlots) / kChainWarps;
  if (rounds < 2) return false;
  args.slots = rounds * kChainWarps;
  args.lookahead = {next, all.blocks * kChainWarps, kChainLookaheadBytes};
  const LaunchShape shape{.blocks = dim3(all.blocks),
                          .threads = (kChainWarps + kChainLoaders) * kWarpLanes,
                          .shared_bytes = args.layout.rings_at + args.slots * piece_bytes,
                          .together = true};
  hold_chain(launcher, args, spread_out(limits, shape));
  return true;
}

}  // namespace nibble::cuda
