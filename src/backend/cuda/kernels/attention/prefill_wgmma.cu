#include "backend/cuda/kernels/attention/prefill_ring.cuh"

// Prefill attention on Hopper, after FlashAttention-3. A block stays on its multiprocessor and claims tiles of 128
// queries. One warpgroup loads. Each of the other two has 64 of the queries, and works out a step's softmax while the
// tensor cores take the values of the step before, or serve the other.
namespace nibble::cuda {
namespace {

constexpr int kThreads = kPrefillConsumerWarps * kWarpLanes + kLoaderThreads;

template <class Tiling, bool kFp8>
class Consumer {
  using Ring = PrefillRing<Tiling>;
  using Sums = float[Tiling::kValueDims / 8][4];
  using Scores = float[Ring::kKeys / 8][4];
  using Weights = uint32_t[Ring::kPages][4];

 public:
  __device__ __forceinline__ explicit Consumer(const Attention& attention) : attention_(attention) {}

  __device__ __forceinline__ void run() {
    for (int parity = 0;; parity ^= 1) {
      await_phase(Ring::queries_full(), parity);
      fence_shared_for_engines(true);
      const PrefillItem item = Ring::shared().item;
      const int steps = __shfl_sync(kAllLanes, item.steps, 0);
      if (steps == 0) return;
      attend(item, steps);
    }
  }

 private:
  __device__ __forceinline__ void attend(const PrefillItem& item, int steps) {
    const QueryTile& tile = item.tile;
    const int query = tile.first + warp_index() * kWarpQueries + lane_index() / 4;
    const PositionRange visible[] = {tile.seen_by(query, attention_), tile.seen_by(query + 8, attention_)};
    Softmax softmax;
    Scores scores;
    Weights weights;
    Sums sums = {};
    next_.await_full();
    start_scores(scores);
    await_wgmmas<0>();
    pin_registers(scores);
    oldest_.release();
    softmax.weigh(scores, item.first_key, visible, attention_);
    pack(weights, scores);
    next_.await_full();
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      start_scores(scores, true);
      start_sums(sums, weights);
      await_wgmmas<1>();
      pin_registers(scores);
      oldest_.release();
      softmax.weigh(scores, item.first_key + step * Ring::kKeys, visible, attention_);
      pin_registers(scores);
      // Without a loop here, the assembler would move the next wait ahead of the softmax.
      next_.await_full();
      await_wgmmas<0>();
      pin_registers(sums);
      oldest_.release();
      pack(weights, scores);
      softmax.decay_sums(sums);
    }
    __syncwarp();
    arrive_if(lane_index() == 0, Ring::queries_free());
    if (kFp8) fence_shared_for_engines(true);
    start_sums(sums, weights);
    await_wgmmas<0>();
    pin_registers(sums);
    oldest_.release();
    softmax.finish();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      write(item, query + 8 * half, half, sums, softmax.most[half], softmax.total[half]);
    }
  }

  // The next stage must be full. With `values_follow`, it also waits for those.
  __device__ __forceinline__ void start_scores(Scores& scores, bool values_follow = false) {
    constexpr int kPanelSteps = kPanelCols / kStepCols;
    constexpr int kStageSteps = Ring::kStageDims / kStepCols;
    const auto offset = [](int step, int panel_bytes) {
      return (step / kPanelSteps * panel_bytes + step % kPanelSteps * kStepCols * 2) / kChunkBytes;
    };
    uint32_t own_queries = shared_address(Ring::shared().queries) + warpgroup_ * (Ring::kQueryPanelBytes / 2);
    pin_registers(own_queries);  // or every step's descriptor would be kept in registers
    const uint64_t queries = describe_panel(own_queries);
#pragma unroll
    for (int part = 0; part < Tiling::kParts; ++part) {
      if (part != 0) next_.await_full();
      const uint64_t keys = describe_panel(shared_address(next_.panels()));
      next_.advance();
      if (Tiling::kParts == 1 && values_follow) next_.await_full();
      if (kFp8) fence_shared_for_engines(true);
      begin_wgmmas();
#pragma unroll
      for (int step = 0; step < kStageSteps; ++step) {
        const uint64_t a = queries + offset(part * kStageSteps + step, Ring::kQueryPanelBytes);
        const uint64_t b = keys + offset(step, Ring::kPanelBytes);
        part == 0 && step == 0 ? wgmma_shared<false>(scores, a, b) : wgmma_shared<true>(scores, a, b);
      }
      commit_wgmmas();
    }
    // A large head leaves room for only three stages, so each is held for as short a time as can be.
    if constexpr (Tiling::kParts > 1) {
      await_wgmmas<1>();
      oldest_.release();
      if (values_follow) next_.await_full();
      if (kFp8) fence_shared_for_engines(true);
    }
  }

  __device__ __forceinline__ void start_sums(Sums& sums, Weights& weights) {
    const uint64_t values = describe_panel(shared_address(next_.panels()), Ring::kPanelBytes);
    next_.advance();
    pin_registers(sums);
    pin_registers(weights);
    begin_wgmmas();
#pragma unroll
    for (int page = 0; page < Ring::kPages; ++page) {
      wgmma<true>(sums, weights[page], values + page * kPageTokens * kPanelRowBytes / kChunkBytes);
    }
    commit_wgmmas();
  }

  __device__ __forceinline__ static void pack(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int page = 0; page < Ring::kPages; ++page) pack_left(weights[page], scores[2 * page], scores[2 * page + 1]);
  }

  __device__ __forceinline__ void write(const PrefillItem& item, int query, int half, Sums& sums, float most,
                                        float total) const {
    if (query >= item.tile.end) return;
    const AttentionMath& math = attention_.math;
    const int row = item.tile.row(query);
    const int head = item.tile.head(query);
    const int first_dim = item.part * Tiling::kValueDims + lane_index() % 4 * 2;
    float factor = output_factor(attention_, head, most, total);
    if (math.gate == OutputGate::per_head) {
      factor *= output_gate(attention_, row, head, 0);
    } else if (math.gate != OutputGate::none) {
      const std::byte* gates = attention_.projected.at(row, gate_column(math, head, first_dim));
#pragma unroll
      for (int i = 0; i < Tiling::kValueDims / 8; ++i) {
        const uint32_t pair = first_dim + 8 * i < math.head_dim ? as<uint32_t>(gates + i * kChunkBytes) : 0;
        sums[i][2 * half] *= times_sigmoid(1, low_bf16(pair));
        sums[i][2 * half + 1] *= times_sigmoid(1, high_bf16(pair));
      }
    }
    const std::byte* output = attention_.output.at(row, head * math.head_dim + first_dim);
#pragma unroll
    for (int i = 0; i < Tiling::kValueDims / 8; ++i) {
      store_if(first_dim + 8 * i < math.head_dim, &as<uint32_t>(output + i * kChunkBytes),
               pack_bf16(sums[i][2 * half] * factor, sums[i][2 * half + 1] * factor));
    }
  }

  const Attention& attention_;
  int warpgroup_ = uniform_warp_index() / kWarpgroupWarps;
  typename Ring::Stage next_;
  typename Ring::Stage oldest_;  // of those in use
};

template <class Tiling, bool kFp8>
__global__ void __launch_bounds__(kThreads, 1) prefill_wgmma_kernel(const __grid_constant__ PrefillArgs args) {
  if constexpr (kHopperCode) {
    constexpr int kLoaderRegisters = Tiling::kDims <= 128 ? 104 : kFp8 ? 72 : 56;
    if (thread_index() == 0) PrefillRing<Tiling>::set_up();
    fence_shared_for_engines(true);
    __syncthreads();
    begin_kernel();
    if (uniform_warp_index() < kPrefillConsumerWarps) {
      grow_registers<(504 - kLoaderRegisters) / 2>();
      Consumer<Tiling, kFp8>(args.attention).run();
    } else {
      shrink_registers<kLoaderRegisters>();
      PrefillLoader<Tiling, kFp8>(args).run();
    }
  }
}

// The most that divide the kv heads evenly, and whose keys and values stay in the L2 cache between tiles.
int band_heads(const Attention& attention) {
  constexpr int64_t kBandBytes = int64_t{32} << 20;
  const AttentionMath& math = attention.math;
  const int keys = attention.step.longest_prompt - math.mask.first_visible(attention.step.longest_prompt - 1);
  int heads = math.kv_heads;
  while (heads > 1 && (math.kv_heads % heads != 0 || int64_t{4} * heads * keys * math.head_dim > kBandBytes)) --heads;
  return heads;
}

}  // namespace

bool attend_prefill_wgmma(Launcher& launcher, const Attention& attention, uint32_t* counter) {
  const AttentionMath& math = attention.math;
  const bool gates_elements = math.gate != OutputGate::none && math.gate != OutputGate::per_head;
  if (!launcher.limits().hopper || math.head_dim % 8 != 0 || attention.output.float32 ||
      (gates_elements && (!math.sigmoid_gate || attention.projected.float32))) {
    return false;
  }
  const CacheView& cache = attention.cache;
  const int stride = head_stride(math.head_dim);
  PrefillArgs args{.attention = attention, .tiles = prompt_tiles(attention, kPrefillQueries), .counter = counter};
  if (cache.type == CacheType::bf16) {
    args.cache_map = map_panels({cache.data, stride, cache.part_heads * 2 * kPageTokens, stride,
                                 std::numeric_limits<int>::max(), cache.page_stride},
                                kPageTokens);
  }
  with_head_tiling(math.head_dim, [&]<class Tiling>(Tiling) {
    args.band_columns = band_heads(attention) * Tiling::kParts;
    args.items = args.tiles * math.kv_heads * Tiling::kParts;
    launcher.launch(
        cache.type == CacheType::fp8 ? prefill_wgmma_kernel<Tiling, true> : prefill_wgmma_kernel<Tiling, false>,
        {dim3(std::min(args.items, launcher.limits().multiprocessors)), kThreads, PrefillRing<Tiling>::kBytes}, args);
  });
  return true;
}

}  // namespace nibble::cuda
