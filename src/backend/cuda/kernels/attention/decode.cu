#include <algorithm>

#include "backend/cuda/kernels/attention/head_preparer.cuh"
#include "backend/cuda/kernels/attention/partial.cuh"
#include "backend/cuda/kernels/attention/tiles.cuh"

// Split-KV attention (flash-decoding) for one new token of each sequence, from the projection to the output in one
// kernel.
//
// A block takes up to 16 query heads of one kv head, and one split of the pages. Each warp streams every nth page of
// them through its own buffer. The warps' results are merged in shared memory, and the splits' by the last to finish.
// The new key and value never come from the cache, so old pages can be fetched before the projection is done.
namespace nibble::cuda {
namespace {

constexpr int kMaxWarps = 8;
constexpr int kMaxSplits = 64;

struct DecodeArgs {
  Attention attention;
  int head_tiles = 0;  // for each kv head
  int tile_heads = 0;
  // [sequence][blockIdx.y][split][head][the sums, their maximum score, their total weight, padding]
  float* partial_sums = nullptr;
  uint32_t* counters = nullptr;
};

template <class Tiling>
struct SharedLayout {
  // The queries come first.
  static constexpr int kNewRowsAt = Tiling::kKeyBytes;  // the key and the value, in bf16
  static constexpr int kPreparerAt = kNewRowsAt + 2 * Tiling::kDims * 2;
  static constexpr int kWarpsAt = align_up<int>(kPreparerAt + sizeof(HeadPreparer<Tiling::kDims>), kLineBytes);
  // For each warp: a page, later its sums; then each head's maximum and total.
  static constexpr int kWarpBytes = Tiling::kPageBytes + kWarpQueries * sizeof(float2);

  __device__ __forceinline__ static HeadPreparer<Tiling::kDims>& preparer() {
    return as<HeadPreparer<Tiling::kDims>>(dynamic_shared() + kPreparerAt);
  }
  __device__ __forceinline__ static std::byte* page(int warp) {
    return dynamic_shared() + kWarpsAt + warp * kWarpBytes;
  }
  __device__ __forceinline__ static float2* weights(int warp) { return &as<float2>(page(warp) + Tiling::kPageBytes); }
  __device__ __forceinline__ static uint16_t* new_row(HeadKind kind) {
    return &as<uint16_t>(dynamic_shared() + kNewRowsAt) + (kind == HeadKind::value ? Tiling::kDims : 0);
  }
};

struct Task {
  int row;
  int position;
  int kv_head;
  int part;
  int first_head;
  int heads;
  bool writes_cache;  // one of the blocks that work out the new key and value
  int first_page;
  int end_page;
  int splits;  // that have any pages
};

template <class Tiling>
__device__ __forceinline__ Task find_task(const DecodeArgs& args, const SequenceView& view) {
  const AttentionMath& math = args.attention.math;
  const int ratio = math.q_heads / math.kv_heads;
  const int column = static_cast<int>(blockIdx.y);
  const int head_tile = column / Tiling::kParts % args.head_tiles;
  const int kv_head = column / Tiling::kParts / args.head_tiles;
  const int first_page = math.mask.first_visible(view.first_position) / kPageTokens;
  const int pages = view.first_position / kPageTokens + 1 - first_page;
  const int split_pages = max(divide_up(pages, static_cast<int>(gridDim.x)), block_warps());
  const int begin = static_cast<int>(blockIdx.x) * split_pages;
  return {.row = view.first_row,
          .position = view.first_position,
          .kv_head = kv_head,
          .part = column % Tiling::kParts,
          .first_head = kv_head * ratio + head_tile * kWarpQueries,
          .heads = min(ratio - head_tile * kWarpQueries, kWarpQueries),
          .writes_cache = head_tile == 0 && column % Tiling::kParts == 0,
          .first_page = first_page + begin,
          .end_page = first_page + min(begin + split_pages, pages),
          .splits = divide_up(pages, split_pages)};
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
    float values[Preparer::kLaneDims];
    if (query || attention.math.kv_source != KvSource::other_layer) {
      Shared::preparer().prepare(attention, kind, query ? task.first_head + index : task.kv_head, task.row, values);
      if (!query) Preparer::cache(attention, kind, task.writes_cache ? slot : -1, values);
    } else {
#pragma unroll
      for (int i = 0; i < Preparer::kLaneDims; ++i) {
        const int dim = Preparer::dim(i);
        values[i] = dim < attention.math.head_dim ? read_cache(attention.cache, slot + dim) : 0;
      }
    }
    // Row 0 of the queries is not swizzled, and neither are the new rows.
    std::byte* rows = query ? dynamic_shared() : reinterpret_cast<std::byte*>(Shared::new_row(kind));
#pragma unroll
    for (int i = 0; i < Preparer::kLaneDims; ++i) {
      as<uint16_t>(rows + element_offset<Tiling::kDims>(query ? index : 0, Preparer::dim(i))) = to_bf16(values[i]);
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
__device__ __forceinline__ void publish(const WarpAttention<Tiling>& state, int heads) {
  using Shared = SharedLayout<Tiling>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = lane_index() / 4 + 8 * half;
    if (head >= heads) continue;
    float2* sums = &as<float2>(Shared::page(warp_index())) + head * Tiling::kValueDims / 2 + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < Tiling::kValueDims / 8; ++i) {
      sums[4 * i] = {state.sums[i][2 * half], state.sums[i][2 * half + 1]};
    }
    if (lane_index() % 4 == 0) Shared::weights(warp_index())[head] = {state.most[half], state.total[half]};
  }
}

template <class Tiling>
__device__ __forceinline__ void merge_and_write(const DecodeArgs& args, const Task& task) {
  using Shared = SharedLayout<Tiling>;
  constexpr int kQuads = Tiling::kValueDims / 4;
  const Attention& attention = args.attention;
  const unsigned tile = blockIdx.z * gridDim.y + blockIdx.y;
  const auto stored = [&](unsigned split, int head) {
    return reinterpret_cast<float4*>(args.partial_sums) +
           ((tile * gridDim.x + split) * args.tile_heads + head) * (kQuads + 1);
  };
  const auto first_dim = [&](int index) { return task.part * Tiling::kValueDims + index % kQuads * 4; };

  for (int index = thread_index(); index < task.heads * kQuads; index += block_threads()) {
    const int head = index / kQuads;
    Partial partial;
#pragma unroll 4
    for (int warp = 0; warp < block_warps(); ++warp) {
      partial.merge((&as<float4>(Shared::page(warp)))[index], Shared::weights(warp)[head]);
    }
    partial.apply_gates(attention, task.row, task.first_head + head, first_dim(index));
    if (task.splits == 1) {
      partial.write(attention, task.row, task.first_head + head, first_dim(index));
      continue;
    }
    stored(blockIdx.x, head)[index % kQuads] = partial.sums;
    if (index % kQuads == 0) stored(blockIdx.x, head)[kQuads] = {partial.most, partial.total, 0, 0};
  }
  if (task.splits == 1 || !is_last_block(args.counters + tile, task.splits)) return;

  for (int index = thread_index(); index < task.heads * kQuads; index += block_threads()) {
    const int head = index / kQuads;
    Partial partial;
    partial.merge_stored(0, 1, task.splits, index % kQuads, kQuads, [&](int split) { return stored(split, head); });
    partial.write(attention, task.row, task.first_head + head, first_dim(index));
  }
}

template <class Tiling>
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes, Tiling::kDims <= 128 ? 2 : 1)
    decode_kernel(const __grid_constant__ DecodeArgs args) {
  allow_next_kernel();
  warm_arguments(args);
  const Attention& attention = args.attention;
  const SequenceView view = attention.step.sequences[blockIdx.z];
  const Task task = find_task<Tiling>(args, view);
  if (view.rows == 0 || task.first_page >= task.end_page) {
    // Another block does the waiting that keeps later kernels in order, and this one makes room for them.
    if (blockIdx.x == 0) await_earlier_kernels();
    return;
  }

  const PageLoader<Tiling> loader{attention, {attention, static_cast<int>(blockIdx.z), task.kv_head}, task.part};
  const PositionRange old{attention.math.mask.first_visible(task.position), task.position - 1};
  const int new_page = task.position / kPageTokens;
  const int last_page = task.end_page > new_page ? loader.head.table[new_page] : -1;
  std::byte* buffer = SharedLayout<Tiling>::page(warp_index());
  const auto fetch = [&](int page) {
    if (page < task.end_page) loader.load(buffer, page, old, lane_index(), kWarpLanes);
    commit_copies();
  };
  // A sequence may share pages that a prompt in this very step is still filling.
  if (attention.step.prompts > 0) await_earlier_kernels();
  fetch(task.first_page + warp_index());
  SharedLayout<Tiling>::preparer().set_up(attention, task.position);
  __syncthreads();
  await_earlier_kernels();
  warm_gates(attention, task);
  prepare<Tiling>(attention, task, loader.head, last_page);
  __syncthreads();

  WarpAttention<Tiling> state;
  for (int page = task.first_page + warp_index(); page < task.end_page; page += block_warps()) {
    await_copies<0>();
    __syncwarp();
    if (page == new_page) insert_new_rows<Tiling>(task, buffer);
    const PositionRange visible{old.first - page * kPageTokens, task.position - page * kPageTokens};
    state.template attend<1>(shared_address(dynamic_shared()), shared_address(buffer), {visible, visible}, attention);
    __syncwarp();
    fetch(page + block_warps());
  }
  state.finish();
  publish(state, task.heads);
  __syncthreads();
  merge_and_write<Tiling>(args, task);
}

}  // namespace

void attend_decode(Launcher& launcher, const Attention& attention, const PartialSums& partial_sums,
                   uint32_t* counters) {
  with_head_tiling(attention.math.head_dim, [&]<class Tiling>(Tiling) {
    using Shared = SharedLayout<Tiling>;
    const GpuLimits& limits = launcher.limits();
    const int ratio = attention.math.q_heads / attention.math.kv_heads;
    const DecodeArgs args{attention, divide_up(ratio, kWarpQueries), std::min(ratio, int{kWarpQueries}),
                          partial_sums.data, counters};
    const int columns = attention.math.kv_heads * args.head_tiles * Tiling::kParts;
    const int tiles = columns * attention.step.decoding;
    const int budget = limits.hopper && Tiling::kDims <= 256 ? limits.half_shared_bytes() : limits.block_shared_bytes;
    // Many short blocks end more evenly than a few long ones.
    const int wanted_warps = tiles > 2 * limits.multiprocessors ? kMaxWarps / 2 : kMaxWarps;
    const int warps = std::min((budget - Shared::kWarpsAt) / Shared::kWarpBytes, wanted_warps);

    const int64_t split_floats = int64_t{tiles} * args.tile_heads * (Tiling::kValueDims + 4);
    const int room = tiles > kAttentionCounters
                         ? 1
                         : static_cast<int>(std::clamp<int64_t>(partial_sums.capacity / split_floats, 1, kMaxSplits));
    const int splits = std::min(std::max(2 * limits.multiprocessors / tiles, attention.step.least_splits), room);
    launcher.launch(decode_kernel<Tiling>,
                    {dim3(splits, columns, attention.step.decoding), warps * kWarpLanes,
                     Shared::kWarpsAt + warps * Shared::kWarpBytes},
                    args);
  });
}

}  // namespace nibble::cuda
