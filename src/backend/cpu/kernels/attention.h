#pragma once

#include "backend/cpu/kernels/float_tile.h"
#include "backend/cpu/kernels/rows.h"

// Attention with a running softmax. Blocks start at multiples of kAttentionBlock and a position that a query cannot
// see adds exactly nothing, so a query's result is the same in any company.
namespace nibble::cpu::NIBBLE_ISA {

inline constexpr int kBlockPages = kAttentionBlock / kPageTokens;

template <CacheType Type>
inline constexpr int kElementBytes = Type == CacheType::f32    ? 4
                                     : Type == CacheType::bf16 ? 2
                                                               : 1;

// fp8 comes out divided by kE4m3Factor.
template <CacheType Type>
NIBBLE_INLINE Floats load_cached(const std::byte* from) {
  if constexpr (Type == CacheType::bf16) return load_bf16(from);
  if constexpr (Type == CacheType::fp8) return load_e4m3(from);
  return load<Floats>(from);
}

template <CacheType Type>
NIBBLE_INLINE Floats undo_cache_factor(Floats values) {
  return Type == CacheType::fp8 ? values * kE4m3Factor : values;
}

struct AttentionBlock {
  int start;
  // The block's own pages, then the next block's, to prefetch. Those out of sight repeat the nearest in sight.
  const std::byte* pages[2 * kBlockPages];
  const std::byte* values[2 * kBlockPages];  // of those pages, [kPageTokens, value_dim]
  int value_dim;
};

// From keys [dims, kPageTokens] to values [kPageTokens, dims]. Four rounds of interleaving transpose a square.
template <class Element>
[[gnu::noinline]] void transpose_page(const std::byte* keys, int dims, std::byte* values) {
  static_assert(kPageTokens == 16 && kHeadDimMultiple == 16);
  typedef Element Line __attribute__((vector_size(16 * sizeof(Element))));  // NOLINT(modernize-use-using): GCC needs it
  for (int dim = 0; dim < dims; dim += 16) {
    Line lines[2][16];
    std::memcpy(lines[0], keys + dim * sizeof(Line), sizeof(lines[0]));
    NIBBLE_UNROLL
    for (int round = 0; round < 4; ++round) {
      NIBBLE_UNROLL
      for (int at = 0; at < 8; ++at) {
        const Line& a = lines[round % 2][at];
        const Line& b = lines[round % 2][at + 8];
        Line* to = lines[1 - round % 2] + 2 * at;
        to[0] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        to[1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
      }
    }
    for (int slot = 0; slot < 16; ++slot) {
      std::memcpy(values + (slot * dims + dim) * sizeof(Element), &lines[0][slot], sizeof(Line));
    }
  }
}

template <CacheType Type, int Queries>
NIBBLE_INLINE void score_block(const HeadPages& head, const AttentionBlock& block, const float* queries,
                               float* scores) {
  constexpr int kVectors = kFloatTileVectors<Queries>;
  static_assert(kAttentionBlock % (kVectors * kLanes) == 0);
  for (int part = 0; part < kAttentionBlock / (kVectors * kLanes); ++part) {
    const int first = part * kVectors * kLanes;
    FloatTile<Queries, kVectors> tile;
    tile.add_products(queries, head.dim, head.dim, [&](int dim, int vector) {
      const int position = first + vector * kLanes;
      const int64_t offset = (int64_t{dim} * kPageTokens + position % kPageTokens) * kElementBytes<Type>;
      if (vector * kLanes % kPageTokens == 0) {
        __builtin_prefetch(block.pages[kBlockPages + position / kPageTokens] + offset);
      }
      return load_cached<Type>(block.pages[position / kPageTokens] + offset);
    });
    tile.for_each([&](int query, int lane, Floats sums) {
      store(scores + query * kAttentionBlock + first + lane, undo_cache_factor<Type>(sums));
    });
  }
}

// Turns one query's scores into weights, and returns the factor by which its earlier sums shrink.
NIBBLE_INLINE float weigh_block(int start, QueryState& state, float* scores) {
  if (start < state.first || start + kAttentionBlock - 1 > state.last) {
    for (int at = 0; at < kAttentionBlock; at += kLanes) {
      const Ints positions = lane_numbers() + (start + at);
      const Ints seen = (positions >= state.first) & (positions <= state.last);
      store(scores + at, seen ? load<Floats>(scores + at) : splat(-__builtin_inff()));
    }
  }
  Floats best = splat(state.largest);
  for (int at = 0; at < kAttentionBlock; at += kLanes) best = larger(load<Floats>(scores + at), best);
  const float top = largest_lane(best);
  Floats total{};
  for (int at = 0; at < kAttentionBlock; at += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + at) - top);
    store(scores + at, weights);
    total += weights;
  }
  const float shrink = top == state.largest ? 1 : exponential(splat(state.largest - top))[0];
  state.largest = top;
  state.total = state.total * shrink + sum_of_lanes(total);
  return shrink;
}

struct BlockWeights {
  const float* weights;  // [queries, kAttentionBlock]
  const float* shrinks;
  // Slots outside these may never have been written, and even a weight of 0 would not hide a NaN.
  int first_slot;
  int end_slot;
};

template <CacheType Type, int Queries, int Vectors>
NIBBLE_INLINE void add_values(const HeadPages& head, const AttentionBlock& block, const BlockWeights& seen,
                              int first_dim, float* sums) {
  const int64_t slot_bytes = int64_t{block.value_dim} * kElementBytes<Type>;
  FloatTile<Queries, Vectors> tile;
  for (int slot = seen.first_slot; slot < seen.end_slot;) {
    const int page = slot / kPageTokens;
    const int count = smaller(seen.end_slot, (page + 1) * kPageTokens) - slot;
    const int64_t offset = slot % kPageTokens * slot_bytes + first_dim * kElementBytes<Type>;
    const std::byte* values = block.values[page] + offset;
    const std::byte* next = block.values[kBlockPages + page] + offset;
    tile.add_products(seen.weights + slot, kAttentionBlock, count, [&](int index, int vector) {
      const int lane_bytes = vector * kLanes * kElementBytes<Type>;
      if (lane_bytes % kCacheLine == 0) __builtin_prefetch(next + index * slot_bytes + lane_bytes);
      return load_cached<Type>(values + index * slot_bytes + lane_bytes);
    });
    slot += count;
  }
  const int stride = head.padded_dim;
  tile.for_each([&](int query, int lane, Floats added) {
    float* sum = sums + query * stride + first_dim + lane;
    store(sum, multiply_add(load<Floats>(sum), splat(seen.shrinks[query]), undo_cache_factor<Type>(added)));
  });
}

template <CacheType Type, int Queries>
[[gnu::noinline]] void attend_block(const HeadPages& head, const AttentionBlock& block, const float* queries,
                                    QueryState* states, float* sums) {
  alignas(kCacheLine) float scores[Queries * kAttentionBlock];
  float shrinks[Queries];
  const BlockWeights seen = {scores, shrinks, larger(states[0].first - block.start, 0),
                             smaller(states[Queries - 1].last + 1 - block.start, kAttentionBlock)};
  if (seen.first_slot >= seen.end_slot) return;
  score_block<Type, Queries>(head, block, queries, scores);
  if (head.score_cap != 0) soft_cap(scores, Queries * kAttentionBlock, head.score_cap);
#pragma GCC unroll 1
  for (int query = 0; query < Queries; ++query) {
    shrinks[query] = weigh_block(block.start, states[query], scores + query * kAttentionBlock);
  }
  constexpr int kVectors = kFloatTileVectors<Queries>;
  int dim = 0;
  for (; dim + kVectors * kLanes <= block.value_dim; dim += kVectors * kLanes) {
    add_values<Type, Queries, kVectors>(head, block, seen, dim, sums);
  }
  for (; dim < block.value_dim; dim += kLanes) add_values<Type, Queries, 1>(head, block, seen, dim, sums);
}

inline void attend(const HeadPages& head, const float* queries, int count, QueryState* states, float* sums) {
  const int first = states[0].first;
  const int last = states[count - 1].last;
  const int64_t slots_bytes = kPageTokens * (head.type == CacheType::f32 ? 4 : head.type == CacheType::bf16 ? 2 : 1);
  alignas(kCacheLine) std::byte latents[kBlockPages][kPageTokens * kMaxLatentRank * sizeof(float)];
  AttentionBlock block{.value_dim = head.latent_dim != 0 ? head.latent_dim : head.padded_dim};
  for (block.start = first - first % kAttentionBlock; block.start <= last; block.start += kAttentionBlock) {
    for (int page = 0; page < 2 * kBlockPages; ++page) {
      const int position = smaller(larger(block.start + page * kPageTokens, first), last);
      block.pages[page] = head.data + head.pages[position / kPageTokens - head.first_page] * head.page_bytes;
      block.values[page] =
          head.latent_dim != 0 ? latents[page % kBlockPages] : block.pages[page] + head.padded_dim * slots_bytes;
    }
    for (int page = 0; page < kBlockPages && head.latent_dim != 0; ++page) {
      auto* transpose = transpose_page<uint16_t>;
      if (head.type == CacheType::f32) transpose = transpose_page<uint32_t>;
      if (head.type == CacheType::fp8) transpose = transpose_page<uint8_t>;
      transpose(block.pages[page], head.latent_dim, latents[page]);
    }
    for_each_tile<kFloatTileRows>(count, [&](int query, auto height) {
      auto* kernel = attend_block<CacheType::bf16, height>;
      if (head.type == CacheType::f32) kernel = attend_block<CacheType::f32, height>;
      if (head.type == CacheType::fp8) kernel = attend_block<CacheType::fp8, height>;
      kernel(head, block, queries + query * head.dim, states + query, sums + query * head.padded_dim);
    });
  }
}

}  // namespace nibble::cpu::NIBBLE_ISA
