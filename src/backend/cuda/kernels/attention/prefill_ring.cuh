#pragma once

#include "backend/cuda/kernels/attention/query_tile.cuh"
#include "backend/cuda/kernels/wgmma.cuh"

// What the warps of prefill_wgmma.cu share, and the work of those that load.
namespace nibble::cuda {

inline constexpr int kPrefillConsumerWarps = 2 * kWarpgroupWarps;
inline constexpr int kPrefillQueries = kPrefillConsumerWarps * kWarpQueries;
inline constexpr int kLoaderThreads = kWarpgroupWarps * kWarpLanes;

// Named barriers. Each warpgroup that multiplies has one for its turn, from kFirstTurn.
inline constexpr int kLoadersBarrier = 1;
inline constexpr int kFirstTurn = 2;

struct PrefillArgs {
  TensorMap cache_map;
  Attention attention;
  int tiles = 0;         // of queries, for each kv head
  int band_columns = 0;  // kv heads and their parts that are worked on together, as their keys fit the L2 cache
  int items = 0;
  uint32_t* counter = nullptr;  // of the items that have been claimed
  int tune = 0;
};

struct PrefillItem {
  QueryTile tile;
  int part;
  int first_key;
  int steps;  // each over one stage of keys; 0 ends the block
};

template <class Tiling>
struct PrefillRing {
  static constexpr int kDims = Tiling::kDims;
  static constexpr int kValueDims = Tiling::kValueDims;
  static constexpr int kPages = kDims <= 128 ? 8 : kDims == 256 ? 5 : 2;
  static constexpr int kKeys = kPages * kPageTokens;
  static constexpr int kPanelBytes = kKeys * kPanelRowBytes;
  static constexpr int kQueryPanelBytes = kPrefillQueries * kPanelRowBytes;
  static constexpr int kQueryBytes = kPrefillQueries * kDims * 2;
  static constexpr int kStageBytes = kPages * Tiling::kPageBytes;
  static constexpr int kStages = std::min((224 * 1024 - kQueryBytes) / kStageBytes, 4);

  // One barrier says that a buffer is full, and the next that it is free.
  struct Shared {
    alignas(kPanelAlignment) std::byte queries[kQueryBytes];
    std::byte stages[kStages][kStageBytes];  // the keys' panels, and then the values'
    uint64_t query_barriers[2];
    uint64_t stage_barriers[kStages][2][2];  // by HeadKind
    PrefillItem item;
    int claimed[2];
  };
  static constexpr int kBytes = sizeof(Shared) + kPanelAlignment;

  __device__ __forceinline__ static Shared& shared() {
    return as<Shared>(dynamic_shared() + (0U - shared_address(dynamic_shared())) % kPanelAlignment);
  }

  __device__ __forceinline__ static uint32_t queries_full() { return shared_address(shared().query_barriers); }
  __device__ __forceinline__ static uint32_t queries_free() { return queries_full() + 8; }

  // For one thread.
  __device__ __forceinline__ static void set_up() {
    init_barrier(queries_full(), kLoaderThreads + 1);
    init_barrier(queries_free(), kPrefillConsumerWarps);
    for (int pair = 0; pair < 2 * kStages; ++pair) {
      init_barrier(shared_address(shared().stage_barriers) + 16 * pair, kWarpgroupWarps);
      init_barrier(shared_address(shared().stage_barriers) + 16 * pair + 8, kPrefillConsumerWarps);
    }
  }

  template <HeadKind kKind>
  struct Cursor {
    static constexpr int kRowDims = kKind == HeadKind::key ? kDims : kValueDims;

    int stage = 0;
    int parity = 0;

    __device__ __forceinline__ std::byte* panels() const {
      return shared().stages[stage] + (kKind == HeadKind::key ? 0 : kKeys * kDims * 2);
    }
    __device__ __forceinline__ uint32_t full() const {
      return shared_address(shared().stage_barriers[stage][static_cast<int>(kKind)]);
    }
    __device__ __forceinline__ void await_full() const { await_phase(full(), parity); }
    __device__ __forceinline__ void await_free() const { await_phase(full() + 8, parity ^ 1); }

    // Each warp calls one of these when it is done with the stage.
    __device__ __forceinline__ void fill() { leave(full()); }
    __device__ __forceinline__ void release() { leave(full() + 8); }

   private:
    __device__ __forceinline__ void leave(uint32_t barrier) {
      arrive_if(lane_index() == 0, barrier);
      parity ^= stage == kStages - 1 ? 1 : 0;
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
  };
};

// Claims items, and brings their queries, keys and values into the ring.
template <class Tiling>
class PrefillLoader {
  using Ring = PrefillRing<Tiling>;

 public:
  __device__ __forceinline__ explicit PrefillLoader(const PrefillArgs& args) : args_(args) {}

  __device__ __forceinline__ void run() {
    const Attention& attention = args_.attention;
    typename Ring::template Cursor<HeadKind::key> keys;
    typename Ring::template Cursor<HeadKind::value> values;
    for (int index = static_cast<int>(blockIdx.x); index < args_.items; index = claim()) {
      const PrefillItem item = find_item(index);
      if (item.tile.first >= item.tile.end) continue;
      const SequenceView& view = item.tile.view;
      const Source source{{attention, item.tile.sequence, item.tile.kv_head},
                          {attention.math.mask.first_visible(view.first_position), view.end() - 1}};
      // Keys go a step ahead of values, as they are used so.
#pragma unroll 1
      for (int step = 0, first = item.first_key; step <= item.steps; ++step, first += Ring::kKeys) {
        if (step < item.steps) load_stage(keys, source, first, 0);
        if (step == 0) {
          hand_over(item);
        } else {
          load_stage(values, source, first - Ring::kKeys, item.part * Tiling::kValueDims);
        }
      }
    }
    hand_over({});
    commit_copies();
    await_copies<0>();
  }

 private:
  struct Source {
    HeadPages pages;
    PositionRange written;  // other slots may hold anything
  };

  __device__ __forceinline__ static int thread() { return thread_index() % kLoaderThreads; }

  __device__ __forceinline__ int claim() {
    int& claimed = Ring::shared().claimed[claims_++ % 2];
    if (thread() == 0) claimed = static_cast<int>(gridDim.x + atomicInc(args_.counter, args_.items - 1));
    meet_at(kLoadersBarrier, kLoaderThreads);
    return claimed;
  }

  // Later tokens see more keys, so they go first.
  __device__ __forceinline__ PrefillItem find_item(int index) const {
    const int band = args_.band_columns;
    const int column = index / (band * args_.tiles) * band + index % band;
    const QueryTile tile = find_prompt_tile(args_.attention, args_.tiles - 1 - index / band % args_.tiles,
                                            kPrefillQueries, column / Tiling::kParts);
    const PositionRange keys = tile.keys(args_.attention.math.mask);
    const int first_key = keys.first / kPageTokens * kPageTokens;
    return {tile, column % Tiling::kParts, first_key, (keys.last - first_key) / Ring::kKeys + 1};
  }

  __device__ __forceinline__ void hand_over(const PrefillItem& item) {
    await_phase(Ring::queries_free(), items_++ % 2 ^ 1);
    if (thread() == 0) Ring::shared().item = item;
    arrive_if(thread() == 0, Ring::queries_full());
    constexpr int kWarpRows = kPrefillQueries / kWarpgroupWarps;
    if (item.steps != 0) {
      load_queries<Tiling::kDims, kWarpRows, Ring::kQueryPanelBytes>(
          args_.attention, item.tile, thread() / kWarpLanes * kWarpRows, Ring::shared().queries);
    }
    arrive_after_copies(Ring::queries_full());
  }

  template <HeadKind kKind>
  __device__ __forceinline__ void load_stage(typename Ring::template Cursor<kKind>& cursor, const Source& source,
                                             int first_key, int first_dim) const {
    if (args_.attention.cache.type == CacheType::fp8) {
      load_through_registers<kKind, 1>(cursor, source, first_key, first_dim);
    } else if (source.written.has(first_key) && source.written.has(first_key + Ring::kKeys - 1)) {
      load_by_map<kKind>(cursor, source, first_key, first_dim);
    } else {
      load_through_registers<kKind, 2>(cursor, source, first_key, first_dim);
    }
    __syncwarp();
    cursor.fill();
  }

  template <HeadKind kKind, class Cursor>
  __device__ __forceinline__ void load_by_map(const Cursor& cursor, const Source& source, int first_key,
                                              int first_dim) const {
    constexpr int kPanels = Cursor::kRowDims / kPanelCols;
    constexpr int kBoxBytes = kPageTokens * kPanelRowBytes;
    const int pages = source.pages.table[first_key / kPageTokens + min(lane_index(), Ring::kPages - 1)];
    const int row = source.pages.first_row + (kKind == HeadKind::value ? kPageTokens : 0);
    cursor.await_free();
#pragma unroll 1
    for (int box = uniform_warp_index() % kWarpgroupWarps; box < Ring::kPages * kPanels; box += kWarpgroupWarps) {
      const int page = __shfl_sync(kAllLanes, pages, box / kPanels);
      if (!is_elected_lane()) continue;
      expect_bytes(cursor.full(), kBoxBytes);
      copy_box(shared_address(cursor.panels()) + box % kPanels * Ring::kPanelBytes + box / kPanels * kBoxBytes,
               &args_.cache_map, first_dim + box % kPanels * kPanelCols, row, page, cursor.full());
    }
  }

  // Widens FP8, and puts zeros for slots that have not been written. A thread has the same columns of every nth key.
  template <HeadKind kKind, int kElementBytes, class Cursor>
  __device__ __forceinline__ void load_through_registers(const Cursor& cursor, const Source& source, int first_key,
                                                         int first_dim) const {
    constexpr int kRowThreads = Cursor::kRowDims * kElementBytes / kChunkBytes;
    constexpr int kKeyStride = kLoaderThreads / kRowThreads;
    constexpr int kLoads = Ring::kKeys / kKeyStride;
    constexpr int kBatch = kLoads % 5 == 0 ? 5 : std::min(kLoads, Tiling::kDims <= 128 ? 8 : 4);
    const Attention& attention = args_.attention;
    // Or the compiler would work out every address ahead, and run out of registers.
    uint32_t own = thread();
    pin_registers(own);
    const int dim = static_cast<int>(own % kRowThreads) * (kChunkBytes / kElementBytes);
    const bool inside = first_dim + dim < head_stride(attention.math.head_dim);
    std::byte* panel = cursor.panels() + dim / kPanelCols * Ring::kPanelBytes;
    const int chunk = dim % kPanelCols / 8;
#pragma unroll 1
    for (int batch = 0; batch < kLoads; batch += kBatch) {
      const int first = static_cast<int>(own / kRowThreads) + batch * kKeyStride;
      uint4 loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned position = first_key + first + i * kKeyStride;
        const bool present = inside && source.written.has(static_cast<int>(position));
        const int page = present ? __ldg(source.pages.table + position / kPageTokens) : 0;
        const int64_t at = source.pages.slot_index(attention, page, kKind, position % kPageTokens) + first_dim + dim;
        loaded[i] = present ? __ldcg(&as<uint4>(attention.cache.data + kElementBytes * at)) : uint4{};
      }
      if (batch == 0) cursor.await_free();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto to = [&](int at) -> uint4& {
          return as<uint4>(panel + chunk_offset<kPanelCols>(first + i * kKeyStride, at));
        };
        if constexpr (kElementBytes == 2) {
          to(chunk) = loaded[i];
        } else {
          to(chunk) = widen_e4m3({loaded[i].x, loaded[i].y});
          to(chunk + 1) = widen_e4m3({loaded[i].z, loaded[i].w});
        }
      }
    }
    fence_shared_for_engines(true);
  }

  const PrefillArgs& args_;
  int claims_ = 0;
  int items_ = 0;
};

}  // namespace nibble::cuda
