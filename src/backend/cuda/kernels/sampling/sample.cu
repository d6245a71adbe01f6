#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/sampling/sampling.h"
#include "base/numbers.h"

// Penalties, masks, top-k, top-p, min-p, sampling and log-probabilities. A block takes a row, and adds up in a fixed
// order, so that a seed gives the same token in any batch.
namespace nibble::cuda {
namespace {

constexpr int kThreads = kWarpLanes * kWarpLanes;
constexpr int kMaxLeaders = 4096;

// Gives every thread the whole block's result.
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

// A token and its logit, as a number that is larger for a better token. 0 is none.
struct TokenKey {
  uint64_t bits = 0;

  __device__ __forceinline__ static TokenKey of(int token, float logit) {
    return {uint64_t{sort_key(logit)} << 32 | ~static_cast<uint32_t>(token)};
  }
  __device__ __forceinline__ int token() const { return static_cast<int>(~bits); }
  __device__ __forceinline__ float logit() const { return from_sort_key(static_cast<uint32_t>(bits >> 32)); }
  __device__ __forceinline__ void meet(TokenKey other) { bits = other.bits > bits ? other.bits : bits; }
};

__device__ __forceinline__ uint64_t warp_largest(uint64_t own) {
  const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(own >> 32));
  return uint64_t{high} << 32 | __reduce_max_sync(kAllLanes, own >> 32 == high ? static_cast<uint32_t>(own) : 0);
}

__device__ __forceinline__ TokenKey best_of(TokenKey own) {
  return {reduce_block(own.bits, [](uint64_t bits) { return warp_largest(bits); })};
}

__device__ __forceinline__ int count_of(int own) {
  return reduce_block(own, [](int count) { return __reduce_add_sync(kAllLanes, count); });
}

// Tokens first, first + stride, and so on, which are dealt to the threads in turn.
struct TokenSet {
  int first = 0;
  int stride = 1;
};

struct Logits {
  float* values = nullptr;
  int vocab = 0;
  const uint32_t* mask = nullptr;  // or none

  // Calls take(token, logit) for the thread's own, with -infinity for a token that is masked.
  template <class Take>
  __device__ __forceinline__ void for_own(TokenSet set, const Take& take) const {
    constexpr int kBatch = 16;  // loading a batch before using any of it overlaps the waits
    const int count = divide_up(vocab - set.first, set.stride);
    for (int index = thread_index(); index < count; index += kBatch * kThreads) {
      const auto token = [&](int i) { return set.first + min(index + i * kThreads, count - 1) * set.stride; };
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = values[token(i)];
      if (mask != nullptr) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          batch[i] = (mask[token(i) >> 5] >> (token(i) & 31) & 1) != 0 ? batch[i] : -kInfinity;
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (index + i * kThreads < count) take(token(i), batch[i]);
      }
    }
  }
};

// The largest sort key that `count` values reach, or 0. own_count(key) says how many of the thread's values do.
template <class OwnCount>
__device__ __forceinline__ uint32_t key_reached_by(int count, const OwnCount& own_count) {
  uint32_t key = 0;
#pragma unroll 1
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    if (count_of(own_count(key | bit)) >= count) key |= bit;
  }
  return key;
}

// The threads' own largest logits give a bound that few others reach, and the search goes on among those.
__device__ __forceinline__ float kth_largest(const Logits& logits, int k) {
  __shared__ uint32_t leaders[kMaxLeaders];
  __shared__ int leader_count;
  if (thread_index() == 0) leader_count = 0;
  uint32_t own_best = 0;
  logits.for_own({}, [&](int, float logit) { own_best = max(own_best, sort_key(logit)); });
  const uint32_t bound = key_reached_by(k, [&](uint32_t key) { return own_best >= key ? 1 : 0; });
  if (own_best >= bound) {
    logits.for_own({}, [&](int, float logit) {
      if (sort_key(logit) < bound || logit == -kInfinity) return;
      if (const int slot = atomicAdd(&leader_count, 1); slot < kMaxLeaders) leaders[slot] = sort_key(logit);
    });
  }
  __syncthreads();
  if (leader_count < k) return -kInfinity;
  return from_sort_key(key_reached_by(k, [&](uint32_t key) {
    int count = 0;
    if (leader_count > kMaxLeaders) {
      logits.for_own({}, [&](int, float logit) { count += sort_key(logit) >= key ? 1 : 0; });
    } else {
      for (int slot = thread_index(); slot < leader_count; slot += kThreads) count += leaders[slot] >= key ? 1 : 0;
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

// Top-p needs no sorting: a token is in the nucleus if the likelier ones do not fill it, and one that is not rules out
// itself and all below it.
__device__ __forceinline__ int draw(const Logits& logits, const SamplingRow& row, float best) {
  float floor = row.min_p > 0 ? fminf(best + row.temperature * logf(row.min_p), best) : -kInfinity;
  if (row.top_k > 0 && row.top_k < logits.vocab) floor = fmaxf(floor, kth_largest(logits, row.top_k));
  const float factor = kLog2E / row.temperature;
  const auto own_mass = [&](TokenSet set) {
    float mass = 0;
    logits.for_own(set, [&](int, float logit) { mass += logit >= floor ? fast_exp2((logit - best) * factor) : 0; });
    return mass;
  };

  float mass = own_mass({});
  const float nucleus = total_of(mass) * row.top_p;
  for (uint64_t random = row.random;;) {
    TokenSet set;
    for (;; mass = own_mass(set)) {
      random = mix_bits(random);
      set.first += set.stride * choose_thread(mass, random);
      if (set.stride >= divide_up(logits.vocab - set.first, kThreads)) break;
      set.stride *= kThreads;
    }
    if (row.top_p >= 1 || logits.values[set.first] == best) return set.first;
    floor = nextafterf(logits.values[set.first], kInfinity);
    mass = own_mass({});
    if (total_of(mass) < nucleus) return set.first;
  }
}

// Edits are made in place and then undone, with each keeping the old logit meanwhile. That is far less than a copy.
__device__ __forceinline__ int choose(const SampleArgs& args, Logits logits, const SamplingRow& row, TokenKey best) {
  LogitEdit* edits = args.edits + row.first_edit;
  if (row.changes_logits()) {
    for (int i = thread_index(); i < row.edits; i += kThreads) {
      const float old = logits.values[edits[i].token];
      logits.values[edits[i].token] = edited_logit(edits[i], old);
      edits[i].bias = old;
    }
    __syncthreads();
    if (row.first_mask_word != kAbsent) logits.mask = args.masks + row.first_mask_word;
    best = {};
    logits.for_own({}, [&](int token, float logit) { best.meet(TokenKey::of(token, logit)); });
    best = best_of(best);
  }
  const int token = row.temperature == 0 ? best.token() : draw(logits, row, best.logit());
  __syncthreads();
  for (int i = thread_index(); i < row.edits; i += kThreads) logits.values[edits[i].token] = edits[i].bias;
  __syncthreads();
  return token;
}

// The likeliest tokens come out one by one. Each thread offers its best, and the winner's warp finds its next.
__device__ __forceinline__ SampledToken score(const Logits& logits, int token, float best, int count, TopLogprob* top) {
  const float chosen = logits.values[token];
  float mass = 0;
  int ahead = 0;
  TokenKey own;
  logits.for_own({}, [&](int other, float logit) {
    mass += fast_exp2((logit - best) * kLog2E);
    ahead += logit > chosen ? 1 : 0;
    own.meet(TokenKey::of(other, logit));
  });
  const float log_total = logf(total_of(mass));
  for (int place = 0; place < count; ++place) {
    const TokenKey winner = best_of(own);
    const int thread = winner.token() % kThreads;
    if (thread / kWarpLanes != warp_index()) continue;
    TokenKey next;
    for (int other = thread + lane_index() * kThreads; other < logits.vocab; other += kWarpLanes * kThreads) {
      const TokenKey rival = TokenKey::of(other, logits.values[other]);
      if (rival.bits < winner.bits) next.meet(rival);
    }
    next = {warp_largest(next.bits)};
    if (thread != thread_index()) continue;
    own = next;
    top[place] = {winner.token(), winner.logit() - best - log_total};
  }
  return {token, chosen - best - log_total, 1 + count_of(ahead)};
}

__global__ void __launch_bounds__(kThreads) sample_kernel(const __grid_constant__ SampleArgs args) {
  begin_kernel();
  const int index = static_cast<int>(blockIdx.x);
  TokenKey best;
  bool finite = true;
  for (int rank = 0; rank < args.ranks; ++rank) {
    const BestToken theirs = args.best[index * args.ranks + rank];
    finite = finite && theirs.token != kNonFiniteLogits;
    best.meet(TokenKey::of(static_cast<int>(theirs.token), theirs.logit));
  }
  SampledToken result{finite ? best.token() : kNonFiniteLogits};
  if (finite && args.tasks != nullptr && args.tasks[index].logits_row != kAbsent) {
    const SamplingRow row = args.tasks[index].row;
    const Logits logits{&as<float>(args.logits.at(args.tasks[index].logits_row, 0)), args.logits.stride};
    result.token = row.given_token != kAbsent ? row.given_token : choose(args, logits, row, best);
    if (row.logprobs != kAbsent) {
      result = score(logits, result.token, best.logit(), row.logprobs, args.top_logprobs + row.first_logprob);
    }
  }
  if (thread_index() != 0) return;
  args.sampled[index] = static_cast<float>(result.token);
  args.results[index] = result;
}

}  // namespace

void sample_tokens(Launcher& launcher, const SampleArgs& args, int rows) {
  launcher.launch(sample_kernel, {dim3(rows), args.tasks == nullptr ? kWarpLanes : kThreads}, args);
}

}  // namespace nibble::cuda
