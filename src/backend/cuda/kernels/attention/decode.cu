#include "backend/cuda/kernels/attention/split_kv.cuh"

// Attention for one new token of each sequence, from the projection to the output in one kernel. The new key and value
// never come from the cache, so old pages can be fetched before the projection is done.
namespace nibble::cuda {
namespace {

struct Task {
  int row;
  int position;
  int kv_head;
  int part;
  int first_head;
  int heads;
  bool writes_cache;  // one of the blocks that work out the new key and value
};

template <class Tiling>
__device__ __forceinline__ Task find_task(const SplitArgs& args, const SequenceView& view) {
  const AttentionMath& math = args.attention.math;
  const int ratio = math.q_heads / math.kv_heads;
  const BlockPlace<Tiling> place(args);
  return {.row = view.first_row,
          .position = view.first_position,
          .kv_head = place.kv_head,
          .part = place.part,
          .first_head = place.kv_head * ratio + place.tile * kWarpQueries,
          .heads = min(ratio - place.tile * kWarpQueries, kWarpQueries),
          .writes_cache = place.tile == 0 && place.part == 0};
}

// Fills the queries, and the new rows if the block has the last page, which is `last_page` in the cache.
template <class Tiling>
__device__ __forceinline__ void prepare(const Attention& attention, const Task& task, const HeadPages& pages,
                                        int last_page) {
  using Shared = SharedLayout<Tiling>;
  using Preparer = HeadPreparer<Tiling::kDims>;
#pragma unroll 1
  for (int index = Preparer::team(); index < task.heads + (last_page >= 0 ? 2 : 0); index += Preparer::teams()) {
    const HeadKind kind = index < task.heads ? HeadKind::query : index == task.heads ? HeadKind::key : HeadKind::value;
    const bool query = kind == HeadKind::query;
    const int64_t slot = pages.slot_index(attention, last_page, kind, task.position % kPageTokens);
    Octet values[Preparer::kOctets];
    if (query || attention.math.kv_source != KvSource::other_layer) {
      Shared::preparer().prepare(attention, kind, query ? task.first_head + index : task.kv_head, task.row, values);
      if (!query) Preparer::cache(attention, kind, task.writes_cache ? slot : -1, values);
    } else {
#pragma unroll
      for (int i = 0; i < 8 * Preparer::kOctets; ++i) {
        const int dim = Preparer::first_dim(i / 8) + i % 8;
        values[i / 8].values[i % 8] = dim < attention.math.head_dim ? read_cache(attention.cache, slot + dim) : 0;
      }
    }
    // Row 0 of the queries is not swizzled, and neither are the new rows.
    std::byte* rows = query ? dynamic_shared() : reinterpret_cast<std::byte*>(Shared::new_row(kind));
#pragma unroll
    for (int octet = 0; octet < Preparer::kOctets; ++octet) {
      as<uint4>(rows + element_offset<Tiling::kDims>(query ? index : 0, Preparer::first_dim(octet))) =
          values[octet].packed();
    }
  }
}

__device__ __forceinline__ void warm_gates(const Attention& attention, const Task& task) {
  constexpr int kLineGates = kLineBytes / 2;
  const AttentionMath& math = attention.math;
  const int dim = thread_index() / kWarpQueries * kLineGates;
  const int head = thread_index() % kWarpQueries;
  if (math.gate == OutputGate::none || head >= task.heads || dim >= math.head_dim) return;
  warm_line(attention.projected.at(task.row, gate_column(math, task.first_head + head, dim)));
}

template <class Tiling>
__device__ __forceinline__ void insert_new_rows(const Task& task, std::byte* page) {
  using Shared = SharedLayout<Tiling>;
  const int slot = task.position % kPageTokens;
  const auto* key = reinterpret_cast<const uint4*>(Shared::new_row(HeadKind::key));
  const auto* value = reinterpret_cast<const uint4*>(Shared::new_row(HeadKind::value) + task.part * Tiling::kValueDims);
  for (int chunk = lane_index(); chunk < Tiling::kDims / 8; chunk += kWarpLanes) {
    as<uint4>(page + chunk_offset<Tiling::kDims>(slot, chunk)) = key[chunk];
    if (chunk >= Tiling::kValueDims / 8) continue;
    as<uint4>(page + Tiling::kKeyBytes + chunk_offset<Tiling::kValueDims>(slot, chunk)) = value[chunk];
  }
  __syncwarp();
}

template <class Tiling>
__global__ void __launch_bounds__(kMaxSplitWarps* kWarpLanes, Tiling::kDims <= 128 ? 2 : 1)
    decode_kernel(const __grid_constant__ SplitArgs args) {
  allow_next_kernel();
  warm_arguments(args);
  const Attention& attention = args.attention;
  const SequenceView view = attention.step.sequences[blockIdx.z];
  const Task task = find_task<Tiling>(args, view);
  const PositionRange old{attention.math.mask.first_visible(task.position), task.position - 1};
  const KeySplit split(task.part, {old.first, task.position});
  if (view.rows == 0 || split.first_page >= split.end_page) {
    // Another block does the waiting that keeps later kernels in order, and this one makes room for them.
    if (blockIdx.y == 0) await_earlier_kernels();
    return;
  }

  const PageLoader<Tiling, true> loader{attention, {attention, static_cast<int>(blockIdx.z), task.kv_head}, task.part};
  const int new_page = task.position / kPageTokens;
  const int last_page = split.end_page > new_page ? loader.head.table[new_page] : -1;
  std::byte* buffer = SharedLayout<Tiling>::page(warp_index());
  const auto fetch = [&](int page) {
    if (page < split.end_page) loader.load(buffer, page, old, lane_index(), kWarpLanes);
    commit_copies();
  };
  // A sequence may share pages that a prompt in this very step is still filling.
  if (attention.step.prompts > 0) await_earlier_kernels();
  fetch(split.first_page + warp_index());
  SharedLayout<Tiling>::preparer().set_up(attention, task.row, task.position);
  __syncthreads();
  await_earlier_kernels();
  warm_gates(attention, task);
  prepare<Tiling>(attention, task, loader.head, last_page);
  __syncthreads();

  const PositionRange visible{old.first, task.position};
  WarpAttention<Tiling> state;
  for (int page = split.first_page + warp_index(); page < split.end_page; page += block_warps()) {
    await_copies<0>();
    __syncwarp();
    if (page == new_page) insert_new_rows<Tiling>(task, buffer);
    state.template attend<1>(shared_address(dynamic_shared()), shared_address(buffer), page * kPageTokens,
                             {visible, visible}, attention);
    __syncwarp();
    fetch(page + block_warps());
  }
  state.finish();
  publish(state, task.heads);
  __syncthreads();
  merge_and_write<Tiling, 1>(args, split, task.heads,
                             [&](int query) { return int2{task.row, task.first_head + query}; });
}

}  // namespace

void attend_decode(Launcher& launcher, const Attention& attention, const PartialSums& partial_sums) {
  with_head_tiling(attention.math.head_dim, [&]<class Tiling>(Tiling) {
    launch_split_kv<Tiling>(launcher, decode_kernel<Tiling>, attention, partial_sums);
  });
}

}  // namespace nibble::cuda
