#include <algorithm>

#include "backend/cuda/kernels/attention/latent_splits.cuh"
#include "backend/cuda/kernels/attention/partial.cuh"
#include "backend/cuda/kernels/gemv/resident.cuh"

// Merges the splits of latent attention: on its own, or on the way into the product that follows it.
namespace nibble::cuda {
namespace {

constexpr int kWarps = 8;
// Every block of a head merges all its splits, so blocks are not made smaller than this.
constexpr int kLeastBlockTiles = 4;

// A block takes 128 dimensions of one query, and each of its warps some of the splits.
__global__ void __launch_bounds__(kWarps* kWarpLanes) merge_splits_kernel(const __grid_constant__ LatentArgs args) {
  __shared__ float4 sums[kWarps][kWarpLanes];
  __shared__ float2 weights[kWarps];
  allow_next_kernel();
  const Attention& attention = args.attention;
  const int index = static_cast<int>(blockIdx.x);
  const int own = static_cast<int>(blockIdx.y);
  const int dim = 4 * (static_cast<int>(blockIdx.z) * kWarpLanes + lane_index());
  const LatentWork work(args, index);
  const int query = work.tile.first + own;
  const int splits = divide_up(work.pages, work.split_pages);
  await_earlier_kernels();
  if (query >= work.tile.end) return;
  Partial partial;
  partial.merge_stored(warp_index(), block_warps(), splits, dim / 4, kMaxLatentRank / 4,
                       [&](int split) { return reinterpret_cast<const float4*>(partial_of(args, index, split, own)); });
  sums[warp_index()][lane_index()] = partial.sums;
  if (lane_index() == 0) weights[warp_index()] = {partial.most, partial.total};
  __syncthreads();
  if (warp_index() != 0) return;
  for (int warp = 1; warp < block_warps(); ++warp) partial.merge(sums[warp][lane_index()], weights[warp]);
  partial.write(attention, work.tile.row(query), work.tile.head(query), dim);
}

struct ExpandArgs {
  LatentArgs splits;
  const MatrixView* value_ups = nullptr;
  Rows output;
  ResidentPlan plan;
};

// A block takes some tiles of one head's matrix, for one sequence.
__global__ void __launch_bounds__(kMaxResidentThreads, 2)
    merge_and_expand_kernel(const __grid_constant__ ExpandArgs args) {
  constexpr int kQuadLanes = 4;  // that share the splits of four dimensions
  constexpr int kBatch = 5;      // splits that a lane has registers for
  constexpr int kWarpQuads = kWarpLanes / kQuadLanes;
  allow_next_kernel();
  warm_arguments(args);
  const ResidentPlan& plan = args.plan;
  const Attention& attention = args.splits.attention;
  const int first_tile = static_cast<int>(blockIdx.x) * plan.tiles;
  const int head = static_cast<int>(blockIdx.y);
  const int tile_queries = args.splits.tile_queries;
  const int index =
      static_cast<int>(blockIdx.z) * divide_up(attention.math.q_heads, tile_queries) + head / tile_queries;
  ResidentRun<Format<CodeKind::bf16, 1>> run(plan);
  run.fetch(args.value_ups[head], first_tile);
  const SequenceView view = attention.step.sequences[blockIdx.z];
  const int splits = divide_up(pages_seen(view), args.splits.split_pages(pages_seen(view)));
  const auto* first_split = reinterpret_cast<const float4*>(partial_of(args.splits, index, 0, head % tile_queries));
  const auto stored = [&](int split) { return first_split + split * tile_queries * (kPartialFloats / 4); };
  const ResidentResult result(plan, first_tile, plan.matrix.rows);
  await_earlier_kernels();

#pragma unroll 1
  for (int quad = warp_index() * kWarpQuads + lane_index() % kWarpQuads; 4 * quad < plan.matrix.cols;
       quad += block_warps() * kWarpQuads) {
    Partial partial;
    partial.merge_stored<kBatch>(lane_index() / kWarpQuads, kQuadLanes, splits, quad, kMaxLatentRank / 4, stored);
    partial.merge_lanes(kWarpQuads);
    partial.merge_lanes(2 * kWarpQuads);
    const float4& sums = partial.sums;
    const float factor = __fdividef(attention.cache.value_scale, partial.total);
    const uint2 pairs{pack_bf16(sums.x * factor, sums.y * factor), pack_bf16(sums.z * factor, sums.w * factor)};
    if (lane_index() < kWarpQuads) {
      as<uint2>(resident_input(plan, 0) + 8 * quad) = 4 * quad < plan.matrix.inputs && splits != 0 ? pairs : uint2{};
    }
  }
  __syncthreads();
  run.multiply(0, 1, 1);
  if (result.exists) store(args.output, view.first_row, head * plan.matrix.rows + result.row, result.sum());
}

}  // namespace

void merge_splits(Launcher& launcher, const LatentArgs& args) {
  if (args.splits == 1) return;
  const int queries = args.decoding ? std::min(decoding_queries(args.attention), args.tile_queries) : args.tile_queries;
  const dim3 blocks(args.tiles, queries, kMaxLatentRank / (4 * kWarpLanes));
  launcher.launch(merge_splits_kernel, {blocks, std::min(divide_up(args.splits, 8), int{kWarps}) * kWarpLanes}, args);
}

bool merge_and_expand(Launcher& launcher, const LatentArgs& args, const LatentAttention& latent) {
  const LatentMath& math = latent.math;
  const MatrixView matrix{.rows = math.value_dim,
                          .inputs = math.rank,
                          .cols = align_up(math.rank, int{kColumnMultiple}),
                          .layout = unit_layout({.codes = CodeKind::bf16})};
  const ResidentPlan plan(matrix, std::min(int{kLeastBlockTiles}, matrix.tiles()), 1, 1);
  const dim3 blocks(divide_up(matrix.tiles(), plan.tiles), math.heads, latent.core.step.decoding);
  const GpuLimits& limits = launcher.limits();
  const bool one_wave = static_cast<int>(blocks.x * blocks.y * blocks.z) <= 2 * limits.multiprocessors;
  if (args.splits == 1 || !one_wave || !plan.fits(limits.block_shared_bytes)) return false;
  launcher.launch(merge_and_expand_kernel, plan.shape(blocks), ExpandArgs{args, latent.value_ups, latent.output, plan});
  return true;
}

}  // namespace nibble::cuda
