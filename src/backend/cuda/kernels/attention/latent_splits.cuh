#pragma once

#include <algorithm>
#include <optional>

#include "backend/cuda/kernels/attention/latent.h"
#include "backend/cuda/kernels/attention/query_tile.cuh"

// How latent attention is cut into tiles of queries and splits of the keys, and where the splits' results lie.
namespace nibble::cuda {

// A split's result for one query: the sums, their maximum score, their total weight, padding.
inline constexpr int kPartialFloats = kMaxLatentRank + 4;

struct LatentArgs {
  Attention attention;
  bool decoding = false;
  int tiles = 0;
  int tile_queries = 0;
  int stage_pages = 0;
  int splits = 0;
  float* partial_sums = nullptr;  // [tile][split][query]

  // What each split takes of so many pages: whole stages.
  constexpr int split_pages(int pages) const { return align_up(divide_up(std::max(pages, 1), splits), stage_pages); }
};

// The most that a decoding sequence has.
constexpr int decoding_queries(const Attention& core) { return core.math.q_heads * core.step.width; }

inline LatentArgs plan_splits(const GpuLimits& limits, const Attention& core, const PartialSums& partial_sums,
                              bool decoding, int tile_queries, int stage_pages) {
  const int tiles = decoding ? core.step.decoding * divide_up(decoding_queries(core), tile_queries)
                             : prompt_tiles(core, tile_queries);
  const int64_t room = partial_sums.capacity / (int64_t{tiles} * tile_queries * kPartialFloats);
  const int wanted = std::max(limits.multiprocessors / tiles, decoding ? core.step.least_splits : 1);
  auto splits = static_cast<int>(std::max<int64_t>(std::min<int64_t>(wanted, room), 1));
  return {core, decoding, tiles, tile_queries, stage_pages, splits, partial_sums.data};
}

// Those that a decoding sequence sees, and none if it only pads the step.
constexpr int pages_seen(const SequenceView& view) {
  return view.rows == 0 ? 0 : view.first_position / kPageTokens + 1;
}

struct LatentWork {
  QueryTile tile;
  int pages;  // that its last query sees
  int split_pages;

  __device__ __forceinline__ LatentWork(const LatentArgs& args, int index) {
    const Attention& attention = args.attention;
    if (args.decoding) {
      const int heads = attention.math.q_heads;
      const int sequence_tiles = divide_up(decoding_queries(attention), args.tile_queries);
      const SequenceView view = attention.step.sequences[index / sequence_tiles];
      const int first = index % sequence_tiles * args.tile_queries;
      tile = {index / sequence_tiles, view, heads, 0, first, min(first + args.tile_queries, view.rows * heads)};
    } else {
      tile = find_prompt_tile(attention, index, args.tile_queries, 0);
    }
    pages = tile.first < tile.end ? tile.position(tile.end - 1) / kPageTokens + 1 : 0;
    split_pages = args.split_pages(pages);
  }
};

__device__ __forceinline__ float* partial_of(const LatentArgs& args, int tile, int split, int query) {
  return args.partial_sums + ((tile * args.splits + split) * args.tile_queries + query) * kPartialFloats;
}

// For the decoding rows, unless they have drafts or too many heads, or the cache is not bf16.
std::optional<LatentArgs> decode_few_heads(Launcher& launcher, const Attention& core, const PartialSums& partial_sums);

// Does nothing if there is one split, which has written the output itself.
void merge_splits(Launcher& launcher, const LatentArgs& args);

// Both merge_splits() and expand_outputs(), for a step of a few decoding rows. False if it has too many.
bool merge_and_expand(Launcher& launcher, const LatentArgs& args, const LatentAttention& latent);

}  // namespace nibble::cuda
