#include "backend/cuda/kernels/gemv/by_warp.h"

#include <algorithm>

#include "backend/cuda/kernels/gemm/formats.h"

namespace nibble::cuda {
namespace {

constexpr int kMultiprocessorWarps = 16;  // that keep memory busy
constexpr int kUnsplitBlockWarps = 4;
constexpr int kRunUnits = 16;  // beside which a warp's start is short
constexpr int kMaxDenseRows = 256;
constexpr int64_t kMaxRereadBytes = 20 << 20;

int row_tiles(const Product& product) {
  return product.matrices.routed() ? product.matrices.routing.most_tiles : divide_up(product.rows, kMaxGemvRows);
}

}  // namespace

bool suits_by_warp(const Matrices& matrices) { return !matrices.mixed_layouts && is_common(matrices.views[0].layout); }

bool gains_by_warp(const Product& product, bool readable) {
  const Matrices& matrices = product.matrices;
  // A dense product's few blocks start wherever there is room first, and load the multiprocessors unevenly. Only 16-bit
  // weights take so few instructions that this does no harm.
  if (code_bits(matrices.views[0].layout.codes) != 16 || product.rows > kMaxDenseRows) return false;
  if (product.rows <= kMaxGemvRows && readable) return true;
  int64_t bytes = 0;
  for (const MatrixView& view : std::span(matrices.views).first(matrices.count)) {
    bytes += int64_t{view.tiles()} * view.units_per_tile() * view.layout.bytes;
  }
  return bytes * row_tiles(product) <= kMaxRereadBytes;
}

void multiply_by_warp(Launcher& launcher, const Product& product, bool routing_settled) {
  const GpuLimits& limits = launcher.limits();
  const Matrices& matrices = product.matrices;
  const UnitLayout& layout = matrices.views[0].layout;
  const int units = matrices.views[0].units_per_tile();
  const auto side_tiles = [&](int job) { return divide_up(matrices.views[job].tiles(), matrices.paired ? 1 : 2); };
  int tiles = 0;
  for (int job = 0; job < matrices.jobs(); ++job) tiles += side_tiles(job) * row_tiles(product);
  if (tiles == 0) return;

  ByWarpArgs args{.product = product,
                  .slot_bytes = 2 * layout.bytes + kMaxGemvRows * slot_row_bytes(layout.codes),
                  .routing_settled = routing_settled};
  const int warp_bytes = kWarpSlots * args.slot_bytes;
  const int wanted_warps = kMultiprocessorWarps * limits.multiprocessors;
  const int splits =
      std::min({wanted_warps / tiles, units, kMultiprocessorWarps, limits.block_shared_bytes / warp_bytes});
  args.splits = splits > 1;
  args.run_tiles = std::max(std::min(kRunUnits / std::max(units, 1), tiles / (2 * wanted_warps)), 1);
  const int warps = args.splits ? splits : kUnsplitBlockWarps;
  for (int job = 0; job < matrices.jobs(); ++job) {
    args.first_block[job + 1] =
        args.first_block[job] + divide_up(side_tiles(job), args.splits ? 1 : args.run_tiles * warps);
  }
  launch_by_warp(launcher, args,
                 {dim3(args.first_block[matrices.jobs()], row_tiles(product)), warps * kWarpLanes, warps * warp_bytes});
}

}  // namespace nibble::cuda
