#include "backend/cuda/kernels/attention/latent_splits.cuh"

// Split-KV attention over a latent cache, for prompts and decoding alike. A block takes a tile of queries and a split
// of the keys. No warp has registers for a whole output, so each scores some of the pairs, the weights pass through
// shared memory, and each then sums an eighth of the dimensions for all the queries.
namespace nibble::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kDims = kMaxLatentRank + kMaxLatentRopeDim;
constexpr int kWarpDims = kMaxLatentRank / kWarps;
constexpr int kPageBytes = kPageTokens * kDims * 2;
constexpr int kRunSteps = 12;
constexpr int kWeightDims = 64;  // a row of weights has room for so many keys
template <int kQueryGroups, int kStagePages>
struct Shape {
  static constexpr int kGroups = kQueryGroups;  // of 16 queries
  static constexpr int kPages = kStagePages;
  static constexpr int kQueries = kGroups * kWarpQueries;
  static constexpr int kWarpPages = divide_up(kGroups * kPages, kWarps);  // that a warp scores, for one group
  static constexpr int kParts = kPages / kWarpPages;

  // Two stages of pages come first.
  static constexpr int kQueriesAt = 2 * kPages * kPageBytes;
  static constexpr int kWeightsAt = kQueriesAt + kGroups * kPageBytes;
  static constexpr int kSharesAt = kWeightsAt + kQueries * kWeightDims * 2;
  static constexpr int kRowsAt = kSharesAt + kParts * kQueries * 4;
  static constexpr int kBytes = kRowsAt + kQueries * 4;

  // Each part's highest score, and in the end its total weight.
  __device__ __forceinline__ static float& share(int part, int query) {
    return (&as<float>(dynamic_shared() + kSharesAt))[part * kQueries + query];
  }
  // What the sums so far decay by, and in the end the highest score.
  __device__ __forceinline__ static float& common(int query) { return (&as<float>(dynamic_shared() + kRowsAt))[query]; }
};

// A bf16 page of the usual size takes far fewer instructions, with eight threads to a row.
__device__ __forceinline__ void load_page(const PageLoader<HeadTiling<kDims>>& loader, std::byte* to, int64_t keys,
                                          PositionRange slots, int thread, int threads) {
  const Attention& attention = loader.attention;
  if (attention.cache.type != CacheType::bf16 || attention.math.head_dim != kDims) {
    return loader.load_rows<kDims>(to, keys, 0, slots, thread, threads);
  }
  for (int row = thread / 8; row < kPageTokens; row += threads / 8) {
    const bool present = slots.has(row);
    const std::byte* from = attention.cache.data + 2 * (keys + (present ? row : 0) * kDims) + thread % 8 * kChunkBytes;
#pragma unroll
    for (int at = 0; at < kDims * 2; at += kLineBytes) {
      copy_chunk(shared_address(to) + chunk_offset<kDims>(row, thread % 8) + at, from + at, present ? kChunkBytes : 0);
    }
  }
}

// The running softmax of a scoring warp. Lane 4g + t has queries g and g + 8 of the warp's group.
template <class S>
struct Scorer {
  int group = warp_index() % S::kGroups;
  int part = warp_index() / S::kGroups;
  float most[2] = {kLowestScore, kLowestScore};
  float total[2] = {};
  float scores[2 * S::kWarpPages][4];

  __device__ __forceinline__ bool active() const { return part < S::kParts; }
  __device__ __forceinline__ int query(int half) const { return group * kWarpQueries + lane_index() / 4 + 8 * half; }
  __device__ __forceinline__ int key(int i) const {
    return part * S::kWarpPages * kPageTokens + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
  }

  // `last` is the last key of the stage that each query sees.
  __device__ __forceinline__ void score(uint32_t stage, float factor, const int (&last)[2]) {
    const uint32_t queries = shared_address(dynamic_shared()) + S::kQueriesAt + group * kPageBytes;
    float sums[2][2 * S::kWarpPages][4] = {};  // even and odd steps do not wait for each other
#pragma unroll 1
    for (int at = 0; at < kDims * 2; at += kRunSteps * kStepCols * 2) {
#pragma unroll
      for (int step = 0; step < kRunSteps; ++step) {
        uint32_t a[4];
        load_left<kDims>(a, queries + at, step);
#pragma unroll
        for (int page = 0; page < S::kWarpPages; ++page) {
          uint32_t b[4];
          load_right<kDims>(b, stage + at + (part * S::kWarpPages + page) * kPageBytes, step);
          mma_square(sums[step % 2][2 * page], sums[step % 2][2 * page + 1], a, b);
        }
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = most[half];
#pragma unroll
      for (int i = 0; i < 4 * S::kWarpPages; ++i) {
        const int at = 2 * half + i % 2;
        scores[i / 2][at] = key(i) <= last[half] ? (sums[0][i / 2][at] + sums[1][i / 2][at]) * factor : -kInfinity;
        highest = fmaxf(highest, scores[i / 2][at]);
      }
      highest = quad_max(highest);
      if (lane_index() % 4 == 0) S::share(part, query(half)) = highest;
    }
  }

  // Once every part has been scored.
  __device__ __forceinline__ void weigh() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float highest = most[half];
#pragma unroll
      for (int other = 0; other < S::kParts; ++other) highest = fmaxf(highest, S::share(other, query(half)));
      const float decay = fast_exp2(most[half] - highest);
      most[half] = highest;
      total[half] *= decay;
      if (part == 0 && lane_index() % 4 == 0) S::common(query(half)) = decay;
#pragma unroll
      for (int i = 0; i < 2 * S::kWarpPages; ++i) {
        const float first = fast_exp2(scores[i][2 * half] - highest);
        const float second = fast_exp2(scores[i][2 * half + 1] - highest);
        total[half] += first + second;
        as<uint32_t>(dynamic_shared() + S::kWeightsAt + element_offset<kWeightDims>(query(half), key(2 * i))) =
            pack_bf16(first, second);
      }
    }
  }

  __device__ __forceinline__ void finish() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = quad_sum(total[half]);
      if (lane_index() % 4 != 0) continue;
      S::share(part, query(half)) = sum;
      if (part == 0) S::common(query(half)) = most[half];
    }
  }
};

template <class S>
struct Summer {
  float sums[S::kGroups][kWarpDims / 8][4] = {};

  __device__ __forceinline__ void add(uint32_t stage) {
#pragma unroll
    for (int row = 0; row < 2 * S::kGroups; ++row) {
      const float decay = S::common(8 * row + lane_index() / 4);
#pragma unroll
      for (int i = 0; i < kWarpDims / 4; ++i) sums[row / 2][i / 2][row % 2 * 2 + i % 2] *= decay;
    }
    const uint32_t weights = shared_address(dynamic_shared()) + S::kWeightsAt;
#pragma unroll
    for (int page = 0; page < S::kPages; ++page) {
      uint32_t a[S::kGroups][4];
#pragma unroll
      for (int group = 0; group < S::kGroups; ++group) {
        load_left<kWeightDims>(a[group], weights + group * kWarpQueries * kWeightDims * 2, page);
      }
#pragma unroll
      for (int step = 0; step < kWarpDims / kStepCols; ++step) {
        uint32_t b[4];
        load_right_transposed<kDims>(b, stage + page * kPageBytes + warp_index() * kWarpDims * 2, step);
#pragma unroll
        for (int group = 0; group < S::kGroups; ++group) {
          mma_square(sums[group][2 * step], sums[group][2 * step + 1], a[group], b);
        }
      }
    }
  }

  __device__ __forceinline__ void write(const LatentArgs& args, const QueryTile& tile, int index) const {
    const Attention& attention = args.attention;
    const int first_dim = warp_index() * kWarpDims + lane_index() % 4 * 2;
#pragma unroll
    for (int row = 0; row < 2 * S::kGroups; ++row) {
      const int own = 8 * row + lane_index() / 4;
      const int query = tile.first + own;
      if (query >= tile.end) continue;
      float total = 0;
#pragma unroll
      for (int part = 0; part < S::kParts; ++part) total += S::share(part, own);
      const auto pair = [&](int i) { return float2{sums[row / 2][i][row % 2 * 2], sums[row / 2][i][row % 2 * 2 + 1]}; };
      if (args.splits > 1) {
        float* partial = partial_of(args, index, static_cast<int>(blockIdx.y), own);
#pragma unroll
        for (int i = 0; i < kWarpDims / 8; ++i) *reinterpret_cast<float2*>(partial + first_dim + 8 * i) = pair(i);
        if (first_dim == 0) *reinterpret_cast<float2*>(partial + kMaxLatentRank) = {S::common(own), total};
        continue;
      }
      const float factor = attention.cache.value_scale / total;
      std::byte* output = attention.output.at(tile.row(query), tile.head(query) * attention.math.head_dim + first_dim);
#pragma unroll
      for (int i = 0; i < kWarpDims / 8; ++i) {
        if (first_dim + 8 * i < attention.math.head_dim) {
          as<uint32_t>(output + i * kChunkBytes) = pack_bf16(pair(i).x * factor, pair(i).y * factor);
        }
      }
    }
  }
};

template <class S>
__global__ void __launch_bounds__(kWarps* kWarpLanes) latent_kernel(const __grid_constant__ LatentArgs args) {
  allow_next_kernel();
  const Attention& attention = args.attention;
  // Later tokens see more keys, so they go first.
  const int index = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const LatentWork work(args, index);
  const QueryTile& tile = work.tile;
  const int first_page = static_cast<int>(blockIdx.y) * work.split_pages;
  const int end_page = min(first_page + work.split_pages, work.pages);
  if (first_page >= end_page) {
    // Another block does the waiting that keeps later kernels in order, and this one makes room for them.
    if (blockIdx.y == 0) await_earlier_kernels();
    return;
  }

  constexpr int kPageThreads = kWarps * kWarpLanes / S::kPages;
  const int own_page = thread_index() / kPageThreads;
  const PageLoader<HeadTiling<kDims>> loader{attention, {attention, tile.sequence, 0}, 0};
  const int last_position = tile.position(tile.end - 1);
  const auto find_keys = [&](int first) {
    const int page = first + own_page;
    return loader.head.slot_index(attention, page < work.pages ? loader.head.table[page] : 0, HeadKind::key, 0);
  };
  const auto load_stage = [&](int stage, int first, int64_t keys) {
    const PositionRange slots{0, last_position - (first + own_page) * kPageTokens};
    std::byte* to = dynamic_shared() + (stage * S::kPages + own_page) * kPageBytes;
    load_page(loader, to, keys, slots, thread_index() % kPageThreads, kPageThreads);
  };
  int64_t next_keys = find_keys(first_page);
  // Only the last page is new, unless it has drafts or shares pages that a prompt in this very step is still filling.
  if (attention.step.prompts > 0 || attention.step.width > 1 || first_page + own_page == work.pages - 1) {
    for (int at = thread_index() % kPageThreads * kLineBytes;
         at < kPageTokens * attention.math.head_dim * 2 && attention.cache.type == CacheType::bf16;
         at += kPageThreads * kLineBytes) {
      prefetch_line(attention.cache.data + 2 * next_keys + at);
    }
    await_earlier_kernels();
  }
  load_stage(0, first_page, next_keys);
  next_keys = find_keys(first_page + S::kPages);
  await_earlier_kernels();
  load_queries<kDims, S::kQueries / kWarps>(attention, tile, warp_index() * S::kQueries / kWarps,
                                            dynamic_shared() + S::kQueriesAt);
  commit_copies();

  Scorer<S> scorer;
  Summer<S> summer;
  const int positions[] = {tile.position(tile.first + scorer.query(0)), tile.position(tile.first + scorer.query(1))};
  for (int page = first_page, stage = 0; page < end_page; page += S::kPages, stage ^= 1) {
    await_copies<0>();
    __syncthreads();
    if (page + S::kPages < end_page) load_stage(stage ^ 1, page + S::kPages, next_keys);
    next_keys = find_keys(page + 2 * S::kPages);
    commit_copies();
    const uint32_t keys = shared_address(dynamic_shared()) + stage * S::kPages * kPageBytes;
    if (scorer.active()) {
      scorer.score(keys, score_factor(attention),
                   {positions[0] - page * kPageTokens, positions[1] - page * kPageTokens});
    }
    __syncthreads();
    if (scorer.active()) scorer.weigh();
    __syncthreads();
    summer.add(keys);
  }
  __syncthreads();
  if (scorer.active()) scorer.finish();
  __syncthreads();
  summer.write(args, tile, index);
}

template <class S>
LatentArgs launch_splits(Launcher& launcher, const Attention& attention, const PartialSums& partial_sums,
                         bool decoding) {
  const LatentArgs args = plan_splits(launcher.limits(), attention, partial_sums, decoding, S::kQueries, S::kPages);
  launcher.launch(latent_kernel<S>, {dim3(args.tiles, args.splits), kWarps * kWarpLanes, S::kBytes}, args);
  return args;
}

// In the largest shape that suits and fits.
LatentArgs attend(Launcher& launcher, const Attention& core, const PartialSums& partial_sums, bool decoding) {
  const int room = launcher.limits().block_shared_bytes;
  const bool few = decoding && decoding_queries(core) <= Shape<2, 4>::kQueries;
  if (!few && Shape<4, 4>::kBytes <= room) return launch_splits<Shape<4, 4>>(launcher, core, partial_sums, decoding);
  if (Shape<2, 4>::kBytes <= room) return launch_splits<Shape<2, 4>>(launcher, core, partial_sums, decoding);
  return launch_splits<Shape<1, 2>>(launcher, core, partial_sums, decoding);  // on any GPU since Ampere
}

}  // namespace

void attend_latent(Launcher& launcher, const LatentAttention& latent, const PartialSums& partial_sums) {
  const StepView& step = latent.core.step;
  if (step.decoding != 0) {
    const std::optional<LatentArgs> few = decode_few_heads(launcher, latent.core, partial_sums);
    const LatentArgs args = few ? *few : attend(launcher, latent.core, partial_sums, true);
    if (step.prompts == 0 && step.width == 1 && merge_and_expand(launcher, args, latent)) return;
    merge_splits(launcher, args);
  }
  if (step.prompts != 0) merge_splits(launcher, attend(launcher, latent.core, partial_sums, false));
  expand_outputs(launcher, latent);
}

}  // namespace nibble::cuda
