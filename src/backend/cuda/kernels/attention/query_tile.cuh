#pragma once

#include "backend/cuda/kernels/attention/tiles.cuh"

// A sequence's queries for one kv head are numbered token by token and then head by head, so any GQA ratio of heads
// fills the tiles.
namespace nibble::cuda {

struct QueryTile {
  int sequence;
  SequenceView view;
  int ratio;
  int kv_head;
  int first;
  int end;

  __device__ __forceinline__ int row(int query) const { return view.first_row + query / ratio; }
  __device__ __forceinline__ int head(int query) const { return kv_head * ratio + query % ratio; }
  __device__ __forceinline__ int position(int query) const { return view.first_position + min(query, end - 1) / ratio; }

  __device__ __forceinline__ PositionRange seen_by(int query, const Attention& attention) const {
    return {attention.math.mask.first_visible(position(query)), last_visible(attention, view, position(query))};
  }

  // Those that any of its queries sees.
  __device__ __forceinline__ PositionRange keys(const Attention& attention) const {
    return {seen_by(first, attention).first, seen_by(end - 1, attention).last};
  }
};

// Those of all the prompts, each with room for a last, partial one.
inline int prompt_tiles(const Attention& attention, int tile_queries) {
  const StepView& step = attention.step;
  return step.prompt_rows * (attention.math.q_heads / attention.math.kv_heads) / tile_queries + step.prompts;
}

__device__ __forceinline__ QueryTile find_prompt_tile(const Attention& attention, int tile, int tile_queries,
                                                      int kv_head) {
  const StepView& step = attention.step;
  const int ratio = attention.math.q_heads / attention.math.kv_heads;
  const auto first_tile = [&](int prompt) {
    return step.sequences[step.decoding + prompt].prompt_rows_before * ratio / tile_queries + prompt;
  };
  const int prompt = step.find_prompt(tile, first_tile);
  const SequenceView view = step.sequences[step.decoding + prompt];
  const int first = (tile - first_tile(prompt)) * tile_queries;
  return {step.decoding + prompt, view, ratio, kv_head, first, min(first + tile_queries, view.rows * ratio)};
}

// A warp starts copying kCount queries, from the tile's `first`, to those rows of shared memory. The rest is zeros.
template <int kDims, int kCount, int kPanelBytes = 0>
__device__ __forceinline__ void load_queries(const Attention& attention, const QueryTile& tile, int first,
                                             std::byte* rows) {
  constexpr int kChunks = kDims / 8;
  const int stride = head_stride(attention.math.head_dim);
  // Eight lanes take a query.
  for (int row = first + lane_index() / 8; row < first + kCount; row += kWarpLanes / 8) {
    const int query = min(tile.first + row, tile.end - 1);
    const std::byte* from = attention.queries.at(tile.row(query), tile.head(query) * stride);
#pragma unroll
    for (int line = 0; line < kChunks; line += 8) {
      const int chunk = line + lane_index() % 8;
      const bool present = tile.first + row < tile.end && 8 * chunk < stride;
      copy_chunk(shared_address(rows) + chunk_offset<kDims, kPanelBytes>(row, chunk),
                 from + (present ? chunk * kChunkBytes : 0), present ? kChunkBytes : 0);
    }
  }
}

}  // namespace nibble::cuda
