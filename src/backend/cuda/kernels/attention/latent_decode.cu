#include "backend/cuda/kernels/attention/latent_splits.cuh"

// Split-KV latent attention for one new token, when all its heads fit in registers. Keys are the tensor cores' rows and
// queries their columns, so that few are padding.
//
// Each warp has 64 dimensions of the queries, the keys and the sums, and streams its own slice of the cache. For each
// stage of keys the warps leave their parts of the scores in shared memory, deal out the queries to add up and weigh
// those, and then all sum their values.
namespace nibble::cuda {
namespace {

constexpr int kWarpDims = 64;
constexpr int kWarps = (kMaxLatentRank + kMaxLatentRopeDim) / kWarpDims;
constexpr int kStageKeys = kWarpLanes;
constexpr int kStagePages = kStageKeys / kPageTokens;
constexpr int kStages = 3;
constexpr int kGroupQueries = 8;
constexpr int kMaxGroups = 4;
constexpr int kPageBytes = kPageTokens * kWarpDims * 2;

// The padding keeps rows in different banks.
template <int kGroups>
struct Shared {
  static constexpr int kQueries = kGroups * kGroupQueries;
  std::byte pages[kWarps][kStages][kStagePages][kPageBytes];
  float score_parts[kWarps][kQueries][kStageKeys + 4];
  alignas(kChunkBytes) uint16_t weights[kQueries][kStageKeys + 8];
  float decays[kQueries];  // of the sums so far
  float totals[kQueries];
};

// A warp's slice of a split's keys, on its way into shared memory. Slots past the last key become zeros.
class KeyStream {
 public:
  __device__ __forceinline__ KeyStream(const Attention& attention, int sequence, int last_key, int first_page,
                                       int end_page)
      : attention_(attention),
        table_(HeadPages(attention, sequence, 0).table),
        page_(first_page),
        end_page_(end_page),
        last_key_(last_key) {
    look_up();
  }

  __device__ __forceinline__ bool reaches_new_key() const {
    return page_ < end_page_ && (page_ + kStagePages) * kPageTokens > last_key_;
  }

  __device__ __forceinline__ void prefetch() const {
    const int page = lane_index() < kPageTokens ? pages_[0] : pages_[1];
    const int dim = warp_index() * kWarpDims;
    if (dim < attention_.math.head_dim) prefetch_line(address(page, lane_index() % kPageTokens, dim));
  }

  __device__ __forceinline__ void fetch(const std::byte* stage) {
    const int chunk = lane_index() % 8;
    const int dim = warp_index() * kWarpDims + 8 * chunk;
    const bool inside = dim < attention_.math.head_dim;
    const int keys = inside ? last_key_ + 1 - page_ * kPageTokens : 0;
    if (page_ < end_page_) {
#pragma unroll
      for (int i = 0; i < kStageKeys / 4; ++i) {
        const int key = 4 * i + lane_index() / 8;
        copy_chunk(shared_address(stage) + chunk_offset<kWarpDims>(key, chunk),
                   address(pages_[4 * i / kPageTokens], key % kPageTokens, inside ? dim : 0),
                   key < keys ? kChunkBytes : 0);
      }
    }
    commit_copies();
    page_ += kStagePages;
    look_up();
  }

 private:
  // A stage ahead, so that nothing waits for the table.
  __device__ __forceinline__ void look_up() {
#pragma unroll
    for (int i = 0; i < kStagePages; ++i) pages_[i] = table_[min(page_ + i, end_page_ - 1)];
  }

  __device__ __forceinline__ const std::byte* address(int page, int slot, int dim) const {
    const std::byte* start = attention_.cache.data + 2 * int64_t{page} * attention_.cache.page_stride;
    return start + static_cast<unsigned>(2 * (slot * attention_.math.head_dim + dim));
  }

  const Attention& attention_;
  const int32_t* table_;
  int page_;
  int end_page_;
  int last_key_;
  int pages_[kStagePages];
};

// A score is the same in any order of the dimensions. So lane 4g + t takes chunks 2t and 2t + 1 of query g and of keys
// g and g + 8, just as they lie.
template <int kGroups>
struct Queries {
  uint4 chunks[kGroups][2];

  __device__ __forceinline__ Queries(const Attention& attention, int row) {
    const int dims = attention.math.head_dim;
    const int dim = warp_index() * kWarpDims + lane_index() % 4 * 16;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int head = group * kGroupQueries + lane_index() / 4;
      const auto* from = &as<uint4>(attention.queries.data) + (row * attention.queries.stride + head * dims + dim) / 8U;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        chunks[group][i] = head < attention.math.q_heads && dim < dims ? __ldcg(from + i) : uint4{};
      }
    }
  }

  __device__ __forceinline__ void score(Shared<kGroups>& shared, const std::byte* stage) const {
#pragma unroll
    for (int page = 0; page < kStagePages; ++page) {
      const int key = page * kPageTokens + lane_index() / 4;
      float scores[kGroups][4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 low = as<uint4>(stage + chunk_offset<kWarpDims>(key, lane_index() % 4 * 2 + i));
        const uint4 high = as<uint4>(stage + chunk_offset<kWarpDims>(key + 8, lane_index() % 4 * 2 + i));
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          mma(scores[group], {low.x, high.x, low.y, high.y}, chunks[group][i].x, chunks[group][i].y);
          mma(scores[group], {low.z, high.z, low.w, high.w}, chunks[group][i].z, chunks[group][i].w);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        const int query = i / 4 * kGroupQueries + lane_index() % 4 * 2 + i % 2;
        shared.score_parts[warp_index()][query][key + i % 4 / 2 * 8] = scores[i / 4][i % 4];
      }
    }
  }
};

// The running softmax of every ninth query. A lane has one key of each stage.
template <int kGroups>
struct Softmax {
  static constexpr int kQueries = Shared<kGroups>::kQueries;
  static constexpr int kOwn = divide_up(kQueries, kWarps);
  float most[kOwn];
  float total[kOwn] = {};

  __device__ __forceinline__ Softmax() {
#pragma unroll
    for (float& score : most) score = kLowestScore;
  }

  __device__ __forceinline__ static int query(int i) { return i * kWarps + warp_index(); }

  __device__ __forceinline__ void weigh(Shared<kGroups>& shared, float factor, bool visible) {
    float scores[kOwn] = {};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        scores[i] += shared.score_parts[warp][min(query(i), kQueries - 1)][lane_index()];
      }
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float score = visible ? scores[i] * factor : -kInfinity;
      const float highest = fmaxf(most[i], from_sort_key(__reduce_max_sync(kAllLanes, sort_key(score))));
      const float decay = fast_exp2(most[i] - highest);
      const float weight = fast_exp2(score - highest);
      most[i] = highest;
      total[i] = total[i] * decay + weight;
      if (query(i) >= kQueries) continue;
      shared.weights[query(i)][lane_index()] = to_bf16(weight);
      if (lane_index() == 0) shared.decays[query(i)] = decay;
    }
  }
};

// Lane 4g + t has queries 2t and 2t + 1 of each group, and every eighth dimension from g.
template <int kGroups>
struct Sums {
  float values[kGroups][kWarpDims / kStepCols][4] = {};

  __device__ __forceinline__ void add(const Shared<kGroups>& shared, const std::byte* stage) {
    uint32_t weights[kGroups][4];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int first = group * kGroupQueries;
      load_matrices(weights[group], shared_address(&shared.weights[first + lane_index() % 8][lane_index() / 8 * 8]));
      const float* decays = &shared.decays[first + lane_index() % 4 * 2];
#pragma unroll
      for (int i = 0; i < kWarpDims / 4; ++i) values[group][i / 4][i % 4] *= decays[i % 2];
    }
#pragma unroll
    for (int page = 0; page < kStagePages; ++page) {
#pragma unroll
      for (int step = 0; step < kWarpDims / kStepCols; ++step) {
        uint32_t b[4];
        load_right_transposed<kWarpDims>(b, shared_address(stage) + page * kPageBytes, step);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          mma(values[group][step], {b[0], b[2], b[1], b[3]}, weights[group][2 * page], weights[group][2 * page + 1]);
        }
      }
    }
  }

  // Calls write(head, dim, sum).
  template <class Write>
  __device__ __forceinline__ void for_each(int heads, const Write& write) const {
#pragma unroll
    for (int own = 0; own < 2 * kGroups; ++own) {
      const int head = own / 2 * kGroupQueries + lane_index() % 4 * 2 + own % 2;
      if (head >= heads) continue;
#pragma unroll
      for (int i = 0; i < kWarpDims / 8; ++i) {
        write(head, warp_index() * kWarpDims + lane_index() / 4 + 8 * i, values[own / 2][i / 2][i % 2 * 2 + own % 2]);
      }
    }
  }
};

template <int kGroups>
__global__ void __launch_bounds__(kWarps* kWarpLanes) latent_decode_kernel(const __grid_constant__ LatentArgs args) {
  allow_next_kernel();
  warm_arguments(args);
  auto& shared = as<Shared<kGroups>>(dynamic_shared());
  const Attention& attention = args.attention;
  const int sequence = static_cast<int>(blockIdx.x);
  const int split = static_cast<int>(blockIdx.y);
  const SequenceView view = attention.step.sequences[sequence];
  const int split_pages = args.split_pages(pages_seen(view));
  const int first_page = split * split_pages;
  const int end_page = min(first_page + split_pages, pages_seen(view));
  if (first_page >= end_page) {
    // Another block does the waiting that keeps later kernels in order, and this one makes room for them.
    if (split == 0) await_earlier_kernels();
    return;
  }

  const auto stage_at = [&](int stage) { return shared.pages[warp_index()][stage][0]; };
  KeyStream keys(attention, sequence, view.first_position, first_page, end_page);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) {
    // A sequence may share pages that a prompt in this very step is still filling.
    if (attention.step.prompts > 0 || keys.reaches_new_key()) {
      keys.prefetch();
      await_earlier_kernels();
    }
    keys.fetch(stage_at(stage));
  }
  await_earlier_kernels();

  const Queries<kGroups> queries(attention, view.first_row);
  Softmax<kGroups> softmax;
  Sums<kGroups> sums;
  const bool has_values = warp_index() * kWarpDims < kMaxLatentRank;
#pragma unroll 1
  for (int page = first_page, stage = 0; page < end_page; page += kStagePages, stage = (stage + 1) % kStages) {
    await_copies<kStages - 1>();
    __syncwarp();
    queries.score(shared, stage_at(stage));
    __syncthreads();
    softmax.weigh(shared, score_factor(attention), page * kPageTokens + lane_index() <= view.first_position);
    __syncthreads();
    if (has_values) sums.add(shared, stage_at(stage));
    __syncwarp();
    keys.fetch(stage_at(stage));
  }

  const int heads = attention.math.q_heads;
  float* partials = partial_of(args, sequence, split, 0);
  if (args.splits > 1 && has_values) {
    sums.for_each(heads, [&](int head, int dim, float sum) { partials[head * kPartialFloats + dim] = sum; });
  }
#pragma unroll
  for (int i = 0; i < softmax.kOwn; ++i) {
    const float total = warp_sum(softmax.total[i]);
    const int head = softmax.query(i);
    if (head >= heads || lane_index() != 0) continue;
    shared.totals[head] = total;
    if (args.splits == 1) continue;
    *reinterpret_cast<float2*>(partials + head * kPartialFloats + kMaxLatentRank) = {softmax.most[i], total};
  }
  if (args.splits > 1) return;
  __syncthreads();
  auto* output = &as<uint16_t>(attention.output.at(view.first_row, 0));
  const int dims = attention.math.head_dim;
  sums.for_each(has_values ? heads : 0, [&](int head, int dim, float sum) {
    if (dim < dims) output[head * dims + dim] = to_bf16(__fdividef(sum, shared.totals[head]));
  });
}

template <int kGroups>
std::optional<LatentArgs> launch_if_it_fits(Launcher& launcher, const Attention& core,
                                            const PartialSums& partial_sums) {
  constexpr int kBytes = sizeof(Shared<kGroups>);
  if (kBytes > launcher.limits().block_shared_bytes) return std::nullopt;
  const LatentArgs args =
      plan_splits(launcher.limits(), core, partial_sums, true, Shared<kGroups>::kQueries, kStagePages);
  launcher.launch(latent_decode_kernel<kGroups>, {dim3(args.tiles, args.splits), kWarps * kWarpLanes, kBytes}, args);
  return args;
}

}  // namespace

std::optional<LatentArgs> decode_few_heads(Launcher& launcher, const Attention& core, const PartialSums& partial_sums) {
  const int groups = divide_up(core.math.q_heads, int{kGroupQueries});
  if (core.cache.type != CacheType::bf16 || groups > kMaxGroups || core.step.width > 1) return std::nullopt;
  if (groups <= 2) return launch_if_it_fits<2>(launcher, core, partial_sums);
  if (groups == 3) return launch_if_it_fits<3>(launcher, core, partial_sums);
  return launch_if_it_fits<kMaxGroups>(launcher, core, partial_sums);
}

}  // namespace nibble::cuda
