#pragma once

#include "backend/cuda/kernels/attention/query_tile.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

// What the warps of prefill_wgmma.cu share, and the work of those that load.
namespace nibble::cuda {

inline constexpr int kPrefillConsumerWarps = 2 * kWarpgroupWarps;
inline constexpr int kPrefillQueries = kPrefillConsumerWarps * kWarpQueries;
inline constexpr int kLoaderThreads = kWarpgroupWarps * kWarpLanes;

struct PrefillArgs {
  TensorMap cache_map;
  Attention attention;
  int tiles = 0;         // of queries, for each kv head
  int band_columns = 0;  // kv heads and their parts that are worked on together, as their keys fit the L2 cache
  int items = 0;
  uint32_t* counter = nullptr;  // of the items that have been claimed
};

struct PrefillItem {
  QueryTile tile;
  int part;
  int first_key;
  int steps;  // each over one stage of keys; 0 ends the block
};

// A stage holds the keys of a step, or a part of their dimensions, or its values. Keys go a step ahead of values.
template <class Tiling>
struct PrefillRing {
  static constexpr int kStageDims = Tiling::kValueDims;
  static constexpr int kPages = kStageDims <= 128 ? 8 : 4;
  static constexpr int kKeys = kPages * kPageTokens;
  static constexpr int kPanelBytes = kKeys * kPanelRowBytes;
  static constexpr int kQueryPanelBytes = kPrefillQueries * kPanelRowBytes;
  static constexpr int kQueryBytes = kPrefillQueries * Tiling::kDims * 2;
  static constexpr int kStageBytes = kKeys * kStageDims * 2;
  static constexpr int kStages = std::min((224 * 1024 - kQueryBytes) / kStageBytes, 8);

  // One barrier says that a buffer is full, and the next that it is free.
  struct Shared {
    alignas(kPanelAlignment) std::byte queries[kQueryBytes];
    std::byte stages[kStages][kStageBytes];
    uint64_t query_barriers[2];
    uint64_t stage_barriers[kStages][2];
    PrefillItem item;
    int claimed[2];
  };
  static constexpr int kBytes = sizeof(Shared) + kPanelAlignment;

  __device__ __forceinline__ static Shared& shared() {
    return as<Shared>(dynamic_shared() + (0U - shared_address(dynamic_shared())) % kPanelAlignment);
  }

  __device__ __forceinline__ static uint32_t queries_full() { return shared_address(shared().query_barriers); }
  __device__ __forceinline__ static uint32_t queries_free() { return queries_full() + 8; }

  struct Stage {
    int index = 0;
    int parity = 0;

    __device__ __forceinline__ std::byte* panels() const { return shared().stages[index]; }
    __device__ __forceinline__ uint32_t full() const { return shared_address(shared().stage_barriers[index]); }
    __device__ __forceinline__ void await_full() const { await_phase(full(), parity); }
    __device__ __forceinline__ void await_free() const { await_phase(full() + 8, parity ^ 1); }

    // Each warp calls one of these when it is done with the stage, and goes on to the next.
    __device__ __forceinline__ void fill() { leave(full()); }
    __device__ __forceinline__ void release() { leave(full() + 8); }

    __device__ __forceinline__ void advance() {
      parity ^= index == kStages - 1 ? 1 : 0;
      index = index == kStages - 1 ? 0 : index + 1;
    }

   private:
    __device__ __forceinline__ void leave(uint32_t barrier) {
      arrive_if(lane_index() == 0, barrier);
      advance();
    }
  };

  // For one thread.
  __device__ __forceinline__ static void set_up() {
    init_barrier(queries_full(), kLoaderThreads + 1);
    init_barrier(queries_free(), kPrefillConsumerWarps);
    for (int index = 0; index < kStages; ++index) {
      init_barrier(Stage{index}.full(), kWarpgroupWarps);
      init_barrier(Stage{index}.full() + 8, kPrefillConsumerWarps);
    }
  }
};

// Claims items, and brings their queries, keys and values into the ring.
template <class Tiling, bool kFp8>
class PrefillLoader {
  using Ring = PrefillRing<Tiling>;

 public:
  __device__ __forceinline__ explicit PrefillLoader(const PrefillArgs& args) : args_(args) {}

  __device__ __forceinline__ void run() {
    const Attention& attention = args_.attention;
    for (int index = static_cast<int>(blockIdx.x); index < args_.items; index = claim()) {
      const PrefillItem item = find_item(index);
      if (item.tile.first >= item.tile.end) continue;
      const SequenceView& view = item.tile.view;
      const HeadPages head(attention, item.tile.sequence, item.tile.kv_head);
      const PositionRange written{attention.math.mask.first_visible(view.first_position), view.end() - 1};
#pragma unroll 1
      for (int turn = 0; turn < (item.steps + 1) * (Tiling::kParts + 1); ++turn) {
        const int step = turn / (Tiling::kParts + 1);
        const int part = turn % (Tiling::kParts + 1);
        const bool keys = part < Tiling::kParts;
        if (!keys && step == 0) {
          hand_over(item);
        } else if (!keys || step < item.steps) {
          load({head, written, keys ? HeadKind::key : HeadKind::value,
                item.first_key + (keys ? step : step - 1) * Ring::kKeys, (keys ? part : item.part) * Ring::kStageDims});
        }
      }
      widen_held();
    }
    hand_over({});
    commit_copies();
    await_copies<0>();
  }

 private:
  // With an FP8 cache, a thread has the same 16 columns of every nth key.
  static constexpr int kRowThreads = Ring::kStageDims / kChunkBytes;
  static constexpr int kKeyStride = kLoaderThreads / kRowThreads;
  static constexpr int kLoads = Ring::kKeys / kKeyStride;

  struct Source {
    HeadPages head;
    PositionRange written;  // other slots may hold anything
    HeadKind kind;
    int first_key;
    int first_dim;
  };

  __device__ __forceinline__ static int thread() { return static_cast<int>(threadIdx.x % kLoaderThreads); }
  __device__ __forceinline__ static int warp() { return uniform_warp_index() % kWarpgroupWarps; }

  __device__ __forceinline__ int claim() {
    int& claimed = Ring::shared().claimed[claims_++ % 2];
    if (thread() == 0) claimed = static_cast<int>(gridDim.x + atomicInc(args_.counter, args_.items - 1));
    meet_at(1, kLoaderThreads);
    return claimed;
  }

  // Later tokens see more keys, so they go first.
  __device__ __forceinline__ PrefillItem find_item(int index) const {
    const int band = args_.band_columns;
    const int column = index / (band * args_.tiles) * band + index % band;
    const QueryTile tile = find_prompt_tile(args_.attention, args_.tiles - 1 - index / band % args_.tiles,
                                            kPrefillQueries, column / Tiling::kParts);
    const PositionRange keys = tile.keys(args_.attention);
    const int first_key = keys.first / kPageTokens * kPageTokens;
    return {tile, column % Tiling::kParts, first_key, (keys.last - first_key) / Ring::kKeys + 1};
  }

  __device__ __forceinline__ void hand_over(const PrefillItem& item) {
    await_phase(Ring::queries_free(), items_++ % 2 ^ 1);
    if (thread() == 0) Ring::shared().item = item;
    arrive_if(thread() == 0, Ring::queries_full());
    constexpr int kWarpRows = kPrefillQueries / kWarpgroupWarps;
    if (item.steps != 0) {
      load_queries<Tiling::kDims, kWarpRows, Ring::kQueryPanelBytes>(args_.attention, item.tile, warp() * kWarpRows,
                                                                     Ring::shared().queries);
    }
    arrive_after_copies(Ring::queries_full());
  }

  __device__ __forceinline__ void load(const Source& source) {
    if (!source.written.has(source.first_key) || !source.written.has(source.first_key + Ring::kKeys - 1)) {
      widen_held();
      return load_edge(source);
    }
    const int pages = source.head.table[source.first_key / kPageTokens + lane_index() % Ring::kPages];
    if (kFp8) return load_codes(source, pages);
    load_by_map(source, pages);
  }

  __device__ __forceinline__ void load_edge(const Source& source) {
    const PageLoader<Tiling> loader{args_.attention, source.head, 0};
    stage_.await_free();
#pragma unroll 1
    for (int page = warp(); page < Ring::kPages; page += kWarpgroupWarps) {
      const int first = source.first_key + page * kPageTokens;
      const PositionRange slots{source.written.first - first, source.written.last - first};
      const int number = slots.last >= 0 ? source.head.table[first / kPageTokens] : 0;
      loader.template load_rows<Ring::kStageDims, Ring::kPanelBytes>(
          stage_.panels() + page * kPageTokens * kPanelRowBytes,
          source.head.slot_index(args_.attention, number, source.kind, 0), source.first_dim, slots, lane_index(),
          kWarpLanes);
    }
    commit_copies();
    await_copies<0>();
    fence_shared_for_engines(true);
    __syncwarp();
    stage_.fill();
  }

  // Lane p has the number of the stage's page p.
  __device__ __forceinline__ void load_by_map(const Source& source, int pages) {
    constexpr int kPanels = Ring::kStageDims / kPanelCols;
    constexpr int kBoxBytes = kPageTokens * kPanelRowBytes;
    const int row = source.head.first_row + (source.kind == HeadKind::value ? kPageTokens : 0);
    stage_.await_free();
#pragma unroll 1
    for (int box = warp(); box < Ring::kPages * kPanels; box += kWarpgroupWarps) {
      const int page = __shfl_sync(kAllLanes, pages, box / kPanels);
      if (!is_elected_lane()) continue;
      expect_bytes(stage_.full(), kBoxBytes);
      copy_box(shared_address(stage_.panels()) + box % kPanels * Ring::kPanelBytes + box / kPanels * kBoxBytes,
               &args_.cache_map, source.first_dim + box % kPanels * kPanelCols, row, page, stage_.full());
    }
    __syncwarp();
    stage_.fill();
  }

  // Each register is loaded anew once what it held of the stage before has been widened, so memory is seldom waited
  // for. Columns beyond the head repeat others, and meet zeros or are dropped.
  __device__ __forceinline__ void load_codes(const Source& source, int pages) {
    const Attention& attention = args_.attention;
    const int stride = head_stride(attention.math.head_dim);
    const int dim = min(source.first_dim + thread() % kRowThreads * kChunkBytes, stride - kChunkBytes);
    const int key = thread() / kRowThreads;
    const std::byte* codes =
        attention.cache.data + source.head.slot_index(attention, 0, source.kind, key % kPageTokens) + dim;
    const auto fetch = [&](int i) {
      const int page = __shfl_sync(kAllLanes, pages, key / kPageTokens + i * kKeyStride / kPageTokens);
      held_[i] = __ldcg(
          &as<uint4>(codes + int64_t{page} * attention.cache.page_stride + i * kKeyStride % kPageTokens * stride));
    };
    if (holds_) return widen(fetch);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) fetch(i);
    holds_ = true;
  }

  __device__ __forceinline__ void widen_held() {
    if (kFp8 && holds_) widen([](int /*i*/) {});
    holds_ = false;
  }

  // A fence here would wait for the loads, so the consumers have one instead.
  template <class Refill>
  __device__ __forceinline__ void widen(const Refill& refill) {
    const int dim = thread() % kRowThreads * kChunkBytes;
    std::byte* panel = stage_.panels() + dim / kPanelCols * Ring::kPanelBytes;
    const auto chunk = [&](int half) {
      return panel + chunk_offset<kPanelCols>(thread() / kRowThreads, dim % kPanelCols / 8 + half);
    };
    // Lanes in the next panel store their halves the other way round, to use the other banks.
    const int first = dim / kPanelCols % 2;
    stage_.await_free();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint2 low = {held_[i].x, held_[i].y};
      const uint2 high = {held_[i].z, held_[i].w};
      as<uint4>(chunk(first) + i * kKeyStride * kPanelRowBytes) = widen_e4m3(first == 0 ? low : high);
      as<uint4>(chunk(1 - first) + i * kKeyStride * kPanelRowBytes) = widen_e4m3(first == 0 ? high : low);
      refill(i);
    }
    __syncwarp();
    stage_.fill();
  }

  const PrefillArgs& args_;
  typename Ring::Stage stage_;
  int claims_ = 0;
  int items_ = 0;
  bool holds_ = false;
  uint4 held_[kLoads];
};

}  // namespace nibble::cuda
