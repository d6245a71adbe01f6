#pragma once

#include "backend/cuda/kernels/attention/softmax.cuh"
#include "backend/cuda/kernels/read_once.cuh"
#include "backend/cuda/kernels/swizzle.cuh"

// Attention on the tensor cores, for one warp: 16 queries that share a kv head, against pages in shared memory.
namespace nibble::cuda {

inline constexpr int kWarpQueries = 16;

// Kernels are compiled for heads of 64, 128, 256 and 512, and pad others with zeros. A warp has registers for the sums
// of 256 dimensions, so two blocks share a larger head: each works out every score, and half of the output.
template <int kHeadDims>
struct HeadTiling {
  static constexpr int kDims = kHeadDims;
  static constexpr int kValueDims = kDims < 256 ? kDims : 256;
  static constexpr int kParts = kDims / kValueDims;
  static constexpr int kKeyBytes = kPageTokens * kDims * 2;  // a warp's queries take the same
  static constexpr int kPageBytes = kKeyBytes + kPageTokens * kValueDims * 2;
};

template <class Body>
void with_head_tiling(int head_dim, const Body& body) {
  if (head_dim <= 64) return body(HeadTiling<64>{});
  if (head_dim <= 128) return body(HeadTiling<128>{});
  if (head_dim <= 256) return body(HeadTiling<256>{});
  return body(HeadTiling<512>{});
}

// Brings pages of one kv head into shared memory as bf16: the keys, and then one part of the values. Slots outside the
// range become zeros, as they may hold anything.
template <class Tiling, bool kReadOnce = false>
struct PageLoader {
  const Attention& attention;
  HeadPages head;
  int part;

  // The threads that take part are numbered from 0.
  __device__ __forceinline__ void load(std::byte* to, int page_number, PositionRange range, int thread,
                                       int threads) const {
    const int first_position = page_number * kPageTokens;
    const PositionRange slots{range.first - first_position, range.last - first_position};
    const int page = slots.last >= 0 ? head.table[page_number] : 0;
    const int64_t keys = head.slot_index(attention, page, HeadKind::key, 0);
    const int64_t values = head.slot_index(attention, page, HeadKind::value, 0);
    load_rows<Tiling::kDims>(to, keys, 0, slots, thread, threads);
    load_rows<Tiling::kValueDims>(to + Tiling::kKeyBytes, values, part * Tiling::kValueDims, slots, thread, threads);
  }

  template <int kRowDims, int kPanelBytes = 0>
  __device__ __forceinline__ void load_rows(std::byte* to, int64_t first_element, int first_dim, PositionRange slots,
                                            unsigned thread, unsigned threads) const {
    constexpr unsigned kChunks = kRowDims / 8;
    const int stride = head_stride(attention.math.head_dim);
    const auto each_chunk = [&](const auto& take) {
#pragma unroll 4
      for (unsigned index = thread; index < kPageTokens * kChunks; index += threads) {
        const int slot = static_cast<int>(index / kChunks);
        const int chunk = static_cast<int>(index % kChunks);
        const bool present = slots.has(slot) && first_dim + 8 * chunk < stride;
        take(to + chunk_offset<kRowDims, kPanelBytes>(slot, chunk), present ? slot * stride + first_dim + 8 * chunk : 0,
             present);
      }
    };
    if (attention.cache.type == CacheType::bf16) {
      const std::byte* from = attention.cache.data + 2 * first_element;
      each_chunk([&](std::byte* chunk, int element, bool present) {
        if constexpr (kReadOnce) {
          copy_chunk_once(OpaqueAddress(shared_address(chunk)), 0, from + 2 * element, present ? kChunkBytes : 0);
        } else {
          copy_chunk(shared_address(chunk), from + 2 * element, present ? kChunkBytes : 0);
        }
      });
    } else {
      const std::byte* from = attention.cache.data + first_element;
      each_chunk([&](std::byte* chunk, int element, bool present) {
        as<uint4>(chunk) = widen_e4m3(present ? __ldcg(&as<uint2>(from + element)) : uint2{});
      });
    }
  }
};

// A warp's queries against pages. Lane 4g + t has of their sums the dimensions 8i + 2t and the next.
template <class Tiling>
struct WarpAttention : Softmax {
  float sums[Tiling::kValueDims / 8][4] = {};

  // `queries` and `pages` are shared addresses. `visible` is for the lane's two queries.
  template <int kPages>
  __device__ __forceinline__ void attend(uint32_t queries, uint32_t pages, int first_key,
                                         const PositionRange (&visible)[2], const Attention& attention) {
    float scores[2 * kPages][4] = {};
    score<kPages>(scores, queries, pages);
    weigh(scores, first_key, visible, attention);
    decay_sums(sums);
    add_values<kPages>(scores, pages);
  }

 private:
  template <int kPages>
  __device__ __forceinline__ static void score(float (&scores)[2 * kPages][4], uint32_t queries, uint32_t pages) {
#pragma unroll
    for (int step = 0; step < Tiling::kDims / kStepCols; ++step) {
      uint32_t a[4];
      load_left<Tiling::kDims>(a, queries, step);
#pragma unroll
      for (int page = 0; page < kPages; ++page) {
        uint32_t b[4];
        load_right<Tiling::kDims>(b, pages + page * Tiling::kPageBytes, step);
        mma_square(scores[2 * page], scores[2 * page + 1], a, b);
      }
    }
  }

  template <int kPages>
  __device__ __forceinline__ void add_values(const float (&weights)[2 * kPages][4], uint32_t pages) {
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      uint32_t a[4];
      pack_left(a, weights[2 * page], weights[2 * page + 1]);
#pragma unroll
      for (int step = 0; step < Tiling::kValueDims / kStepCols; ++step) {
        uint32_t b[4];
        load_right_transposed<Tiling::kValueDims>(b, pages + page * Tiling::kPageBytes + Tiling::kKeyBytes, step);
        mma_square(sums[2 * step], sums[2 * step + 1], a, b);
      }
    }
  }
};

}  // namespace nibble::cuda
