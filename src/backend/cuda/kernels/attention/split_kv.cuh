#pragma once

#include <algorithm>

#include "backend/cuda/kernels/attention/head_preparer.cuh"
#include "backend/cuda/kernels/attention/partial.cuh"
#include "backend/cuda/kernels/attention/tiles.cuh"

// Split-KV attention (flash-decoding), for sequences with few queries.
//
// A block takes up to 16 queries of one kv head, and one split of the pages. Each warp streams every nth page of them
// through its own buffer. The warps' results are merged in shared memory, and the splits' by the last to finish.
namespace nibble::cuda {

inline constexpr int kMaxSplitWarps = 8;

struct SplitArgs {
  Attention attention;
  int query_tiles = 0;  // for each kv head
  int tile_queries = 0;
  // [sequence][blockIdx.x][split][query][the sums, their maximum score, their total weight, padding]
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

// What a block takes of its sequence.
template <class Tiling>
struct BlockPlace {
  int part;
  int tile;  // of the kv head's queries
  int kv_head;

  __device__ __forceinline__ explicit BlockPlace(const SplitArgs& args)
      : part(static_cast<int>(blockIdx.x) % Tiling::kParts),
        tile(static_cast<int>(blockIdx.x) / Tiling::kParts % args.query_tiles),
        kv_head(static_cast<int>(blockIdx.x) / Tiling::kParts / args.query_tiles) {}
};

struct KeySplit {
  int part;
  int first_page;
  int end_page;
  int count;  // of those that have any pages

  __device__ __forceinline__ KeySplit(int value_part, PositionRange keys) : part(value_part) {
    const int first = keys.first / kPageTokens;
    const int pages = keys.last / kPageTokens + 1 - first;
    const int split_pages = max(divide_up(pages, static_cast<int>(gridDim.y)), block_warps());
    const int begin = static_cast<int>(blockIdx.y) * split_pages;
    first_page = first + begin;
    end_page = first + min(begin + split_pages, pages);
    count = divide_up(pages, split_pages);
  }
};

// The lanes of four queries store at once, and would otherwise meet in the same banks.
__device__ __forceinline__ int swizzled_quad(int query, int quad) { return quad ^ (query % 4 * 2); }

template <class Tiling>
__device__ __forceinline__ void publish(const WarpAttention<Tiling>& state, int queries) {
  using Shared = SharedLayout<Tiling>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = lane_index() / 4 + 8 * half;
    if (query >= queries) continue;
    float2* sums = &as<float2>(Shared::page(warp_index())) + query * Tiling::kValueDims / 2 + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < Tiling::kValueDims / 8; ++i) {
      sums[2 * swizzled_quad(query, 2 * i)] = {state.sums[i][2 * half], state.sums[i][2 * half + 1]};
    }
    if (lane_index() % 4 == 0) Shared::weights(warp_index())[query] = {state.most[half], state.total[half]};
  }
}

// One query's results over several parts of the keys, in shared or in global memory.
struct Parts {
  const float4* sums;
  const float2* weights;
  int stride;  // in bytes
  int count;

  // The partials' quads are kQuadStep apart. Loading a batch before merging any of it overlaps the waits.
  template <int kQuadStep, int kOwn>
  __device__ __forceinline__ void merge_into(Partial (&partials)[kOwn]) const {
    constexpr int kBatch = kOwn < 4 ? 8 : 6;
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      float4 others[kBatch][kOwn];
      float2 theirs[kBatch];
      float highest = partials[0].most;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = min(first + i, count - 1) * stride;
        theirs[i] = as<float2>(reinterpret_cast<const std::byte*>(weights) + at);
#pragma unroll
        for (int own = 0; own < kOwn; ++own) {
          others[i][own] = as<float4>(reinterpret_cast<const std::byte*>(sums + own * kQuadStep) + at);
        }
        highest = fmaxf(highest, theirs[i].x);
      }
#pragma unroll
      for (Partial& partial : partials) partial.rebase(highest);
#pragma unroll
      for (int i = 0; i < kBatch * kOwn; ++i) {
        const auto [most, total] = theirs[i / kOwn];
        partials[i % kOwn].add(others[i / kOwn][i % kOwn], total,
                               first + i / kOwn < count ? fast_exp2(most - highest) : 0);
      }
    }
  }
};

// place(query) gives the row and the head of each of the block's queries. A thread takes kOwn quads of one at a time.
//
// One loop merges the warps, and then the splits. Code that only the last block ran would have to come from memory.
template <class Tiling, int kOwn, class Place>
__device__ __forceinline__ void merge_and_write(const SplitArgs& args, const KeySplit& split, int queries,
                                                const Place& place) {
  using Shared = SharedLayout<Tiling>;
  constexpr int kQuads = Tiling::kValueDims / 4;
  constexpr int kQueryThreads = kQuads / kOwn;
  const Attention& attention = args.attention;
  const unsigned tile = blockIdx.z * gridDim.x + blockIdx.x;
  const int split_quads = args.tile_queries * (kQuads + 1);
#pragma unroll 1
  for (bool warps = true;; warps = false) {
    const bool finishes = !warps || split.count == 1;
#pragma unroll 1
    for (int index = thread_index(); index < queries * kQueryThreads; index += block_threads()) {
      const int query = index / kQueryThreads;
      const int quad = index % kQueryThreads;
      float4* stored =
          reinterpret_cast<float4*>(args.partial_sums) + tile * gridDim.y * split_quads + query * (kQuads + 1);
      const Parts parts = warps ? Parts{&as<float4>(Shared::page(0)) + query * kQuads + swizzled_quad(query, quad),
                                        Shared::weights(0) + query, Shared::kWarpBytes, block_warps()}
                                : Parts{stored + quad, reinterpret_cast<float2*>(stored + kQuads),
                                        split_quads * int{sizeof(float4)}, split.count};
      Partial partials[kOwn];
      parts.merge_into<kQueryThreads>(partials);
      const auto [row, head] = place(query);
      stored += blockIdx.y * split_quads;
#pragma unroll
      for (int own = 0; own < kOwn; ++own) {
        const int first_dim = split.part * Tiling::kValueDims + 4 * (own * kQueryThreads + quad);
        if (warps) partials[own].apply_gates(attention, row, head, first_dim);
        if (finishes) {
          partials[own].write(attention, row, head, first_dim);
        } else {
          stored[own * kQueryThreads + quad] = partials[own].sums;
        }
      }
      if (!finishes && quad == 0) stored[kQuads] = {partials[0].most, partials[0].total, 0, 0};
    }
    if (finishes || !is_last_block(args.counters + tile, split.count)) return;
  }
}

template <class Tiling>
void launch_split_kv(Launcher& launcher, void (*kernel)(SplitArgs), const Attention& attention,
                     const PartialSums& partial_sums) {
  constexpr int kMaxSplits = 64;
  using Shared = SharedLayout<Tiling>;
  const GpuLimits& limits = launcher.limits();
  const int queries = attention.math.q_heads / attention.math.kv_heads * attention.step.width;
  const SplitArgs args{attention, divide_up(queries, kWarpQueries), std::min(queries, int{kWarpQueries}),
                       partial_sums.data, partial_sums.counters};
  const int columns = attention.math.kv_heads * args.query_tiles * Tiling::kParts;
  const int tiles = columns * attention.step.decoding;
  const int budget = limits.hopper && Tiling::kDims <= 256 ? limits.half_shared_bytes() : limits.block_shared_bytes;
  // Many short blocks end more evenly than a few long ones.
  const int wanted_warps = tiles > 2 * limits.multiprocessors ? kMaxSplitWarps / 2 : kMaxSplitWarps;
  const int warps = std::min((budget - Shared::kWarpsAt) / Shared::kWarpBytes, wanted_warps);

  const int64_t split_floats = int64_t{tiles} * args.tile_queries * (Tiling::kValueDims + 4);
  const int room = tiles > PartialSums::kCounters
                       ? 1
                       : static_cast<int>(std::clamp<int64_t>(partial_sums.capacity / split_floats, 1, kMaxSplits));
  const int splits = std::min(std::max(2 * limits.multiprocessors / tiles, attention.step.least_splits), room);
  // A short sequence has keys for only its first splits, whose blocks then start first.
  launcher.launch(kernel,
                  {dim3(columns, splits, attention.step.decoding), warps * kWarpLanes,
                   Shared::kWarpsAt + warps * Shared::kWarpBytes},
                  args);
}

}  // namespace nibble::cuda
