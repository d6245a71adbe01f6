#include <algorithm>

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/sampling.h"
#include "base/numbers.h"

namespace nibble::cuda {
namespace {

constexpr int kSearchThreads = 256;
constexpr int kLogitsPerThread = 8;
constexpr int kDrawThreads = kWarpLanes * kWarpLanes;
constexpr int kMaxLeaders = 4096;

// A candidate is its logit's sort key and then its token, inverted so that the first wins. All ones means not finite.
__global__ void __launch_bounds__(kSearchThreads) find_best_kernel(const __grid_constant__ TokenSearch args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  float* logits = &as<float>(args.logits.at(row, 0));
  uint32_t best_key = 0;
  uint32_t best_token = 0;
  const int stride = static_cast<int>(gridDim.y) * kSearchThreads;
  for (int first = static_cast<int>(blockIdx.y) * kSearchThreads + thread_index(); first < args.vocab;
       first += kLogitsPerThread * stride) {
    float values[kLogitsPerThread];
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) values[i] = logits[min(first + i * stride, args.vocab - 1)];
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) {
      const int token = first + i * stride;
      if (token >= args.vocab) continue;
      float logit = values[i];
      if (args.cap != 0) logits[token] = logit = capped(logit, args.cap);
      const uint32_t key = fabsf(logit) < kInfinity ? sort_key(logit) : ~0U;
      if (key <= best_key) continue;
      best_key = key;
      best_token = ~static_cast<uint32_t>(token);
    }
  }
  const uint32_t key = __reduce_max_sync(kAllLanes, best_key);
  const uint32_t token = __reduce_max_sync(kAllLanes, best_key == key ? best_token : 0);
  BestSoFar& so_far = args.so_far[row];
  if (lane_index() == 0) atomicMax(&so_far.packed, static_cast<unsigned long long>(key) << 32 | token);
  if (!is_last_block(&so_far.blocks_done, static_cast<int>(gridDim.y)) || thread_index() != 0) return;
  const uint64_t best = atomicExch(&so_far.packed, 0);
  const auto winner = static_cast<uint32_t>(best >> 32);
  args.best[row] = {winner == ~0U ? kNonFiniteLogits : static_cast<int32_t>(~best), from_sort_key(winner)};
}

// Gives every thread of a draw's block the whole block's result.
template <class T, class InWarp>
__device__ __forceinline__ T reduce_block(T value, const InWarp& in_warp) {
  __shared__ T results[kWarpLanes];
  value = in_warp(value);
  __syncthreads();
  if (lane_index() == 0) results[warp_index()] = value;
  __syncthreads();
  return in_warp(results[lane_index()]);
}

__device__ __forceinline__ float total_of(float value) {
  return reduce_block(value, [](float own) { return warp_sum(own); });
}

__device__ __forceinline__ uint32_t largest_of(uint32_t value) {
  return reduce_block(value, [](uint32_t own) { return __reduce_max_sync(kAllLanes, own); });
}

// Tokens first, first + stride, and so on, which are dealt to the threads in turn.
struct TokenSet {
  int first = 0;
  int stride = 1;
};

// Loading a batch before using any of it overlaps the waits.
template <class Take>
__device__ __forceinline__ void for_own_logits(const float* logits, int vocab, TokenSet set, const Take& take) {
  constexpr int kBatch = 16;
  const int count = divide_up(vocab - set.first, set.stride);
  for (int index = thread_index(); index < count; index += kBatch * kDrawThreads) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      values[i] = logits[set.first + min(index + i * kDrawThreads, count - 1) * set.stride];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (index + i * kDrawThreads < count) take(values[i]);
    }
  }
}

// The largest sort key that `count` values reach, or 0. own_count(key) says how many of the thread's values do.
template <class OwnCount>
__device__ __forceinline__ uint32_t key_reached_by(int count, const OwnCount& own_count) {
  uint32_t key = 0;
#pragma unroll 1
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    if (reduce_block(own_count(key | bit), [](int own) { return __reduce_add_sync(kAllLanes, own); }) >= count) {
      key |= bit;
    }
  }
  return key;
}

// The threads' own largest logits give a bound that few others reach, and the search goes on among those.
__device__ __forceinline__ float kth_largest(const float* logits, int vocab, int k) {
  __shared__ uint32_t leaders[kMaxLeaders];
  __shared__ int leader_count;
  if (thread_index() == 0) leader_count = 0;
  uint32_t own_best = 0;
  for_own_logits(logits, vocab, {}, [&](float logit) { own_best = max(own_best, sort_key(logit)); });
  const uint32_t bound = key_reached_by(k, [&](uint32_t key) { return own_best >= key ? 1 : 0; });
  if (own_best >= bound) {
    for_own_logits(logits, vocab, {}, [&](float logit) {
      if (sort_key(logit) < bound) return;
      if (const int slot = atomicAdd(&leader_count, 1); slot < kMaxLeaders) leaders[slot] = sort_key(logit);
    });
  }
  __syncthreads();
  return from_sort_key(key_reached_by(k, [&](uint32_t key) {
    int count = 0;
    if (leader_count > kMaxLeaders) {
      for_own_logits(logits, vocab, {}, [&](float logit) { count += sort_key(logit) >= key ? 1 : 0; });
    } else {
      for (int slot = thread_index(); slot < leader_count; slot += kDrawThreads) count += leaders[slot] >= key ? 1 : 0;
    }
    return count;
  }));
}

// A thread, with a chance in proportion to its mass: the first to finish a race with exponential times.
__device__ __forceinline__ int choose_thread(float mass, uint64_t random) {
  const float uniform = (static_cast<float>(mix_bits(random + thread_index()) >> 32) + 0.5F) * 0x1p-32F;
  const uint32_t speed = mass > 0 ? __float_as_uint(mass / -log1pf(-uniform)) + 1 : 0;
  return static_cast<int>(largest_of(speed == largest_of(speed) ? thread_index() : 0));
}

// A block takes a row. As in the engine's sampler, a token outside the nucleus rules out itself and all below it.
__global__ void __launch_bounds__(kDrawThreads) draw_kernel(const __grid_constant__ TokenSearch args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const TokenDraw draw = args.draws[row];
  if (draw.temperature == 0) return;
  const BestToken best = args.best[row];
  if (best.token == kNonFiniteLogits) return;
  const float* logits = &as<float>(args.logits.at(row, 0));
  float floor = draw.min_p > 0 ? fminf(best.logit + draw.temperature * logf(draw.min_p), best.logit) : -kInfinity;
  if (draw.top_k > 0 && draw.top_k < args.vocab) floor = fmaxf(floor, kth_largest(logits, args.vocab, draw.top_k));
  const float factor = kLog2E / draw.temperature;
  const auto own_mass = [&](TokenSet set) {
    float mass = 0;
    for_own_logits(logits, args.vocab, set,
                   [&](float logit) { mass += logit >= floor ? fast_exp2((logit - best.logit) * factor) : 0; });
    return mass;
  };

  float mass = own_mass({});
  const float nucleus = total_of(mass) * draw.top_p;
  TokenSet set;
  for (uint64_t random = draw.random;;) {
    for (set = {};; mass = own_mass(set)) {
      random = mix_bits(random);
      set.first += set.stride * choose_thread(mass, random);
      if (set.stride >= divide_up(args.vocab - set.first, kDrawThreads)) break;
      set.stride *= kDrawThreads;
    }
    if (draw.top_p >= 1 || logits[set.first] == best.logit) break;
    floor = nextafterf(logits[set.first], kInfinity);
    mass = own_mass({});
    if (total_of(mass) < nucleus) break;
  }
  if (thread_index() == 0) args.best[row] = {set.first, logits[set.first]};
}

}  // namespace

void find_best(Launcher& launcher, const TokenSearch& search, int rows) {
  const int blocks = std::min(divide_up(search.vocab, kSearchThreads * kLogitsPerThread),
                              divide_up(8 * launcher.limits().multiprocessors, rows));
  launcher.launch(find_best_kernel, {dim3(rows, blocks), kSearchThreads}, search);
}

void draw_tokens(Launcher& launcher, const TokenSearch& search, int rows) {
  launcher.launch(draw_kernel, {dim3(rows), kDrawThreads}, search);
}

}  // namespace nibble::cuda
