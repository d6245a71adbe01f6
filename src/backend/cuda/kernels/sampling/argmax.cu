#include <algorithm>

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/sampling/sampling.h"

// What each rank does with its own part of the logits.
namespace nibble::cuda {
namespace {

constexpr int kSearchThreads = 256;
constexpr int kLogitsPerThread = 8;

// A candidate is its logit's sort key and then its token, inverted so that the first wins. All ones means not finite.
__global__ void __launch_bounds__(kSearchThreads) find_best_kernel(const __grid_constant__ Argmax args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const LogitShard& shard = args.shard;
  float* logits = &as<float>(shard.logits.at(row, 0));
  uint32_t best_key = 0;
  uint32_t best_token = 0;
  const int stride = static_cast<int>(gridDim.y) * kSearchThreads;
  for (int first = static_cast<int>(blockIdx.y) * kSearchThreads + thread_index(); first < shard.tokens;
       first += kLogitsPerThread * stride) {
    float values[kLogitsPerThread];
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) values[i] = logits[min(first + i * stride, shard.tokens - 1)];
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) {
      const int token = first + i * stride;
      if (token >= shard.tokens) continue;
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
  const int32_t found = winner == ~0U ? kNonFiniteLogits : shard.first_token + static_cast<int32_t>(~best);
  for (int rank = 0; rank < shard.ranks; ++rank) {
    args.best[row * shard.ranks + rank] =
        rank == shard.rank ? BestToken{static_cast<float>(found), from_sort_key(winner)} : BestToken{};
  }
}

__global__ void choose_drafts_kernel(const __grid_constant__ DraftChoice args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  BestToken best = args.best[row * args.ranks];
  for (int rank = 1; rank < args.ranks; ++rank) {
    if (const BestToken theirs = args.best[row * args.ranks + rank]; theirs.logit > best.logit) best = theirs;
  }
  const int32_t token = draft_token(static_cast<int32_t>(best.token), args.token_offsets);
  args.on_gpu[*args.first_draft + row] = static_cast<float>(token);
  args.on_host[*args.first_draft + row] = token;
}

struct SpreadArgs {
  LogitShard shard;
  const RowTask* tasks = nullptr;
  Rows whole;
};

__global__ void __launch_bounds__(kSearchThreads) spread_kernel(const __grid_constant__ SpreadArgs args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const int to = args.tasks[row].logits_row;
  if (to == kAbsent) return;
  const int stride = static_cast<int>(gridDim.y) * kSearchThreads;
  for (int token = static_cast<int>(blockIdx.y) * kSearchThreads + thread_index(); token < args.whole.stride;
       token += stride) {
    const int own = token - args.shard.first_token;
    store(args.whole, to, token, own >= 0 && own < args.shard.tokens ? load(args.shard.logits, row, own) : 0);
  }
}

}  // namespace

void find_best(Launcher& launcher, const Argmax& argmax, int rows) {
  const int blocks = std::min(divide_up(argmax.shard.tokens, kSearchThreads * kLogitsPerThread),
                              divide_up(8 * launcher.limits().multiprocessors, rows));
  launcher.launch(find_best_kernel, {dim3(rows, blocks), kSearchThreads}, argmax);
}

void choose_drafts(Launcher& launcher, const DraftChoice& choice, int rows) {
  launcher.launch(choose_drafts_kernel, {dim3(rows), 1}, choice);
}

void spread_logits(Launcher& launcher, const LogitShard& shard, const RowTask* tasks, const Rows& whole, int rows) {
  const int blocks = divide_up(whole.stride, kSearchThreads * kLogitsPerThread);
  launcher.launch(spread_kernel, {dim3(rows, blocks), kSearchThreads}, SpreadArgs{shard, tasks, whole});
}

}  // namespace nibble::cuda
