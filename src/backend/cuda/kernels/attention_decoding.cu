#include <algorithm>

#include "backend/cuda/kernels/attention_tiles.cuh"

// Attention for one new token of each sequence, from the projection to the output in one kernel.
//
// A block takes up to 16 query heads of one kv head, and one split of the pages. Each warp streams every nth page of
// them through its own buffer. The warps' results are merged in shared memory, and the splits' by the last to finish.
// The new key and value never come from the cache, so old pages can be fetched before the projection is done.
namespace nibble::cuda {
namespace {

constexpr int kMostWarps = 8;
constexpr int kMostSplits = 64;

struct DecodingArgs {
  Attention attention;
  int head_tiles = 0;  // for each kv head
  int tile_heads = 0;
  // [sequence][blockIdx.y][split][head][the sums, their maximum score, their total weight]
  float* partial_sums = nullptr;
  uint32_t* counters = nullptr;
};

template <class Tiling>
struct SharedLayout {
  // The queries come first.
  static constexpr int kNewRowsAt = Tiling::kKeyBytes;  // the key and the value, in bf16
  static constexpr int kWarpsAt = kNewRowsAt + 2 * Tiling::kDims * 2;
  // For each warp: a page, later its sums; then a head being prepared, later its maxima and totals.
  static constexpr int kWarpBytes = Tiling::kPageBytes + Tiling::kDims * 4;

  __device__ __forceinline__ static std::byte* page(int warp) {
    return dynamic_shared() + kWarpsAt + warp * kWarpBytes;
  }
  __device__ __forceinline__ static float* spare(int warp) { return &as<float>(page(warp) + Tiling::kPageBytes); }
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
__device__ __forceinline__ Task find_task(const DecodingArgs& args, const SequenceView& view) {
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
__device__ __forceinline__ void prepare(const Attention& attention, const Task& task, int last_page) {
  using Shared = SharedLayout<Tiling>;
  const int stride = head_stride(attention.math.head_dim);
  const bool cached = attention.math.kv_source == KvSource::other_layer;
  HeadPreparer head(attention, Shared::spare(warp_index()));
  for (int index = warp_index(); index < task.heads + (last_page >= 0 ? 2 : 0); index += block_warps()) {
    const HeadKind kind = index < task.heads ? HeadKind::query : index == task.heads ? HeadKind::key : HeadKind::value;
    if (kind == HeadKind::query || !cached) {
      head.prepare(kind, kind == HeadKind::query ? task.first_head + index : task.kv_head, task.row, task.position);
    }
    const int64_t slot = slot_index(attention.math, last_page, task.kv_head, kind, task.position % kPageTokens);
    for (int dim = lane_index(); dim < Tiling::kDims; dim += kWarpLanes) {
      if (kind == HeadKind::query) {
        as<uint16_t>(dynamic_shared() + element_offset<Tiling::kDims>(index, dim)) = to_bf16(head[dim]);
        continue;
      }
      float value = 0;
      if (dim < stride) {
        value = cached ? read_cache(attention.cache, slot + dim)
                       : write_cache(attention.cache, kind, task.writes_cache ? slot + dim : -1, head[dim]);
      }
      Shared::new_row(kind)[dim] = to_bf16(value);
    }
  }
}

// Each of these would otherwise be a wait of its own, one after another. A warp takes each.
__device__ __forceinline__ void warm_inputs(const Attention& attention, const Task& task) {
  const AttentionMath& math = attention.math;
  const auto warm = [&](int warp, const void* array, int bytes) {
    if (array == nullptr || warp != warp_index() || lane_index() * kLineBytes >= bytes) return;
    warm_line(static_cast<const std::byte*>(array) + lane_index() * kLineBytes);
  };
  const int head_bytes = math.head_dim * attention.projected.element_bytes();
  const int key = math.q_width() + task.kv_head * math.head_dim;
  warm(0, attention.frequencies, math.rotary.pairs * 4);
  warm(1, attention.q_norm.weight, math.head_dim * 4);
  warm(2, attention.k_norm.weight, math.head_dim * 4);
  if (math.kv_source != KvSource::other_layer) {
    warm(3, attention.projected.at(task.row, key), head_bytes);
    warm(3, attention.projected.at(task.row, key + math.v_width()), head_bytes);
  }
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
    for (int i = 0; i < Tiling::kValueDims / 8; ++i)
      sums[4 * i] = {state.sums[i][2 * half], state.sums[i][2 * half + 1]};
    if (lane_index() % 4 == 0)
      reinterpret_cast<float2*>(Shared::spare(warp_index()))[head] = {state.most[half], state.total[half]};
  }
}

// Two neighbouring dimensions of one head, over some of the keys.
struct Partial {
  float2 sums{};
  float most = kLowestScore;
  float total = 0;

  __device__ __forceinline__ void merge(float2 other_sums, float2 most_and_total) {
    const float highest = fmaxf(most, most_and_total.x);
    const float mine = fast_exp2(most - highest);
    const float theirs = fast_exp2(most_and_total.x - highest);
    sums = {sums.x * mine + other_sums.x * theirs, sums.y * mine + other_sums.y * theirs};
    total = total * mine + most_and_total.y * theirs;
    most = highest;
  }
};

template <class Tiling>
__device__ __forceinline__ void merge_and_write(const DecodingArgs& args, const Task& task) {
  using Shared = SharedLayout<Tiling>;
  constexpr int kPairs = Tiling::kValueDims / 2;
  const Attention& attention = args.attention;
  const auto write = [&](int head, int pair, const Partial& partial) {
    const int dim = task.part * Tiling::kValueDims + 2 * pair;
    if (dim >= attention.math.head_dim) return;
    const float factor = output_factor(attention, task.first_head + head, partial.most, partial.total);
    write_output(attention, task.row, task.first_head + head, dim, partial.sums.x * factor);
    write_output(attention, task.row, task.first_head + head, dim + 1, partial.sums.y * factor);
  };
  const unsigned group = blockIdx.z * gridDim.y + blockIdx.y;
  const auto stored = [&](unsigned split, int head) {
    return reinterpret_cast<float2*>(args.partial_sums) +
           ((group * gridDim.x + split) * args.tile_heads + head) * (kPairs + 1);
  };

  for (int index = thread_index(); index < task.heads * kPairs; index += block_threads()) {
    const int head = index / kPairs;
    Partial partial;
#pragma unroll 4
    for (int warp = 0; warp < block_warps(); ++warp) {
      partial.merge((&as<float2>(Shared::page(warp)))[index], reinterpret_cast<float2*>(Shared::spare(warp))[head]);
    }
    if (task.splits == 1) {
      write(head, index % kPairs, partial);
      continue;
    }
    stored(blockIdx.x, head)[index % kPairs] = partial.sums;
    if (index % kPairs == 0) stored(blockIdx.x, head)[kPairs] = {partial.most, partial.total};
  }
  if (task.splits == 1 || !is_last_block(args.counters + group, task.splits)) return;

  for (int index = thread_index(); index < task.heads * kPairs; index += block_threads()) {
    const int head = index / kPairs;
    Partial partial;
    // Loading a batch before merging any of it overlaps the waits.
    constexpr int kBatch = 8;
    for (int first = 0; first < task.splits; first += kBatch) {
      float2 loaded[kBatch][2];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float2* from = stored(min(first + i, task.splits - 1), head);
        loaded[i][0] = __ldcg(from + index % kPairs);
        loaded[i][1] = __ldcg(from + kPairs);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < task.splits) partial.merge(loaded[i][0], loaded[i][1]);
      }
    }
    write(head, index % kPairs, partial);
  }
}

template <class Tiling>
__global__ void __launch_bounds__(kMostWarps* kWarpLanes, Tiling::kDims <= 128 ? 2 : 1)
    attend_decoding_kernel(const __grid_constant__ DecodingArgs args) {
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

  const PageLoader<Tiling> loader{attention, page_table(attention, static_cast<int>(blockIdx.z)), task.kv_head,
                                  task.part};
  const PositionRange old{attention.math.mask.first_visible(task.position), task.position - 1};
  const int new_page = task.position / kPageTokens;
  const int last_page = task.end_page > new_page ? loader.table[new_page] : -1;
  std::byte* buffer = SharedLayout<Tiling>::page(warp_index());
  const auto fetch = [&](int page) {
    if (page < task.end_page) loader.load(buffer, page, old, lane_index(), kWarpLanes);
    commit_copies();
  };
  // A sequence may share pages that a prompt in this very step is still filling.
  if (attention.step.prompts > 0) await_earlier_kernels();
  prefetch_array(attention.frequencies, attention.math.rotary.pairs * 4);
  prefetch_array(attention.q_norm.weight, attention.math.head_dim * 4);
  prefetch_array(attention.k_norm.weight, attention.math.head_dim * 4);
  fetch(task.first_page + warp_index());
  await_earlier_kernels();
  warm_inputs(attention, task);
  prepare<Tiling>(attention, task, last_page);
  __syncthreads();

  WarpAttention<Tiling> state;
  for (int page = task.first_page + warp_index(); page < task.end_page; page += block_warps()) {
    await_copies<0>();
    __syncwarp();
    if (page == new_page) insert_new_rows<Tiling>(task, buffer);
    const PositionRange visible{old.first - page * kPageTokens, task.position - page * kPageTokens};
    state.template attend<1>(shared_address(dynamic_shared()), shared_address(buffer), {visible, visible},
                             score_factor(attention));
    __syncwarp();
    fetch(page + block_warps());
  }
  state.finish();
  publish(state, task.heads);
  __syncthreads();
  merge_and_write<Tiling>(args, task);
}

}  // namespace

void attend_decoding(Launcher& launcher, const Attention& attention, const PartialSums& partial_sums,
                     uint32_t* counters) {
  with_head_tiling(attention.math.head_dim, [&]<class Tiling>(Tiling) {
    using Shared = SharedLayout<Tiling>;
    const GpuLimits& limits = launcher.limits();
    const int ratio = attention.math.q_heads / attention.math.kv_heads;
    const DecodingArgs args{attention, divide_up(ratio, kWarpQueries), std::min(ratio, int{kWarpQueries}),
                            partial_sums.data, counters};
    const int columns = attention.math.kv_heads * args.head_tiles * Tiling::kParts;
    const int groups = columns * attention.step.decoding;
    const int budget = limits.hopper && Tiling::kDims <= 256 ? limits.half_shared_bytes() : limits.block_shared_bytes;
    // Many short blocks end more evenly than a few long ones.
    const int wanted_warps = groups > 2 * limits.multiprocessors ? kMostWarps / 2 : kMostWarps;
    const int warps = std::min((budget - Shared::kWarpsAt) / Shared::kWarpBytes, wanted_warps);

    const int64_t split_floats = int64_t{groups} * args.tile_heads * (Tiling::kValueDims + 2);
    const int room = groups > kAttentionCounters
                         ? 1
                         : static_cast<int>(std::clamp<int64_t>(partial_sums.capacity / split_floats, 1, kMostSplits));
    const int splits = std::min(std::max(2 * limits.multiprocessors / groups, attention.step.least_splits), room);
    launcher.launch(attend_decoding_kernel<Tiling>,
                    {dim3(splits, columns, attention.step.decoding), warps * kWarpLanes,
                     Shared::kWarpsAt + warps * Shared::kWarpBytes},
                    args);
  });
}

}  // namespace nibble::cuda
