#include "backend/cuda/kernels/attention/query_tile.cuh"
#include "backend/cuda/kernels/attention/split_kv.cuh"

// Attention for a token and its drafts, which share each read of the cache.
namespace nibble::cuda {
namespace {

template <class Tiling>
__global__ void __launch_bounds__(kMaxSplitWarps* kWarpLanes, Tiling::kDims <= 128 ? 2 : 1)
    verify_kernel(const __grid_constant__ SplitArgs args) {
  allow_next_kernel();
  warm_arguments(args);
  const Attention& attention = args.attention;
  const int sequence = static_cast<int>(blockIdx.z);
  const SequenceView view = attention.step.sequences[sequence];
  const int ratio = attention.math.q_heads / attention.math.kv_heads;
  const BlockPlace<Tiling> place(args);
  const int first = place.tile * kWarpQueries;
  const QueryTile tile{sequence, view, ratio, place.kv_head, first, min(first + kWarpQueries, view.rows * ratio)};
  const PositionRange keys = tile.keys(attention);
  const KeySplit split(place.part, keys);
  if (first >= tile.end || split.first_page >= split.end_page) {
    // Another block does the waiting that keeps later kernels in order, and this one makes room for them.
    if (blockIdx.y == 0) await_earlier_kernels();
    return;
  }

  const PageLoader<Tiling> loader{attention, {attention, sequence, place.kv_head}, place.part};
  std::byte* buffer = SharedLayout<Tiling>::page(warp_index());
  const auto fetch = [&](int page) {
    if (page < split.end_page) loader.load(buffer, page, keys, lane_index(), kWarpLanes);
    commit_copies();
  };
  const int first_page = split.first_page + warp_index();
  const PositionRange low = tile.seen_by(first + lane_index() / 4, attention);
  const PositionRange high = tile.seen_by(first + lane_index() / 4 + 8, attention);
  // A sequence may share pages that a prompt in this very step is still filling.
  if (attention.step.prompts > 0) await_earlier_kernels();
  // A page with new rows is fetched twice. The first time brings the old ones near.
  const bool has_new_rows = first_page >= view.first_position / kPageTokens;
#pragma unroll 1
  for (int time = 0; time < (has_new_rows ? 2 : 1); ++time) {
    fetch(first_page);
    if (time == 0) await_earlier_kernels();
    if (time == 0 && has_new_rows) await_copies<0>();
  }
  // The last warps take the queries, as they are the least likely to have such a page.
  for (int query = 4 * (block_warps() - 1 - warp_index()); query < kWarpQueries; query += 4 * block_warps()) {
    load_queries<Tiling::kDims, 4>(attention, tile, query, dynamic_shared());
    commit_copies();
    await_copies<0>();
  }
  __syncthreads();

  WarpAttention<Tiling> state;
  for (int page = first_page; page < split.end_page; page += block_warps()) {
    await_copies<0>();
    __syncwarp();
    state.template attend<1>(shared_address(dynamic_shared()), shared_address(buffer), page * kPageTokens, {low, high},
                             attention);
    __syncwarp();
    fetch(page + block_warps());
  }
  state.finish();
  publish(state, tile.end - first);
  __syncthreads();
  merge_and_write<Tiling, Tiling::kValueDims / 64>(args, split, tile.end - first, [&](int query) {
    return int2{tile.row(first + query), tile.head(first + query)};
  });
}

}  // namespace

void attend_verify(Launcher& launcher, const Attention& attention, const PartialSums& partial_sums) {
  with_head_tiling(attention.math.head_dim, [&]<class Tiling>(Tiling) {
    launch_split_kv<Tiling>(launcher, verify_kernel<Tiling>, attention, partial_sums);
  });
}

}  // namespace nibble::cuda
