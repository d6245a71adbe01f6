#pragma once

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/moe/routing.h"

// From a token's logits to its experts.
namespace nibble::cuda {

// A warp takes a token, and a lane every 32nd expert.
template <int kLaneExperts>
struct Candidates {
  float scores[kLaneExperts];
  uint32_t ranks[kLaneExperts];  // 0 once chosen

  __device__ __forceinline__ Candidates(const ExpertChoice& choice, int token) {
    const RouterMath& router = choice.router;
    float logits[kLaneExperts];
    float biases[kLaneExperts];
    float most = -kInfinity;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      const int expert = min(i * kWarpLanes + lane_index(), router.experts - 1);
      logits[i] = __ldcg(&as<float>(choice.logits.at(token, expert)));
      biases[i] = choice.selection_bias == nullptr ? 0 : choice.selection_bias[expert];
    }
#pragma unroll
    for (float& logit : logits) {
      logit = capped(logit, router.logit_cap);
      most = fmaxf(most, logit);
    }
    const bool softmax = router.score == RouterScore::softmax;
    if (softmax) most = warp_max(most);
    float total = 0;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      scores[i] = raw_expert_score(router, logits[i], most);
      if (i * kWarpLanes + lane_index() < router.experts) total += scores[i];
    }
    const float normalizer = softmax ? 1 / warp_sum(total) : 1;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      scores[i] *= normalizer;
      const float rank = choice.selection_bias == nullptr ? logits[i] : scores[i] + biases[i];
      ranks[i] = i * kWarpLanes + lane_index() < router.experts ? max(sort_key(rank), 1U) : 0;
      biases[i] += scores[i];
    }
    if (router.groups > 1) keep_best_groups(router, biases);
  }

  __device__ __forceinline__ void keep_best_groups(const RouterMath& router, const float (&merits)[kLaneExperts]) {
    const int size = router.group_size();
    float own_merit = -kInfinity;  // lane g keeps group g's
#pragma unroll 1
    for (int group = 0; group < router.groups; ++group) {
      float best = -kInfinity;
      float second = -kInfinity;
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        const int within = i * kWarpLanes + lane_index() - group * size;
        const float merit = within >= 0 && within < size ? merits[i] : -kInfinity;
        second = fmaxf(second, fminf(best, merit));
        best = fmaxf(best, merit);
      }
      const float highest = warp_max(best);
      const uint32_t holder =
          __reduce_min_sync(kAllLanes, static_cast<uint32_t>(best == highest ? lane_index() : kWarpLanes));
      const float sum = highest + warp_max(lane_index() == static_cast<int>(holder) ? second : best);
      if (lane_index() == group) own_merit = sum;
    }
    int better = 0;
    for (int group = 0; group < router.groups; ++group) {
      const float merit = __shfl_sync(kAllLanes, own_merit, group);
      better += merit > own_merit || (merit == own_merit && group < lane_index()) ? 1 : 0;
    }
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (__shfl_sync(kAllLanes, better, (i * kWarpLanes + lane_index()) / size) >= router.top_groups) ranks[i] = 0;
    }
  }

  // Every lane gets the best expert left, and its score.
  __device__ __forceinline__ int take_best(float& score) {
    uint32_t rank = 0;
    int best = 0;
    score = 0;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (ranks[i] <= rank) continue;
      rank = ranks[i];
      best = i * kWarpLanes + lane_index();
      score = scores[i];
    }
    const uint32_t highest = __reduce_max_sync(kAllLanes, rank);
    best = static_cast<int>(__reduce_min_sync(kAllLanes, static_cast<uint32_t>(rank == highest ? best : kMaxExperts)));
    score = __shfl_sync(kAllLanes, score, best);
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (i * kWarpLanes + lane_index() == best) ranks[i] = 0;
    }
    return best;
  }
};

struct Chosen {
  int expert;
  float weight;
};

// Lane k gets the kth choice, and those past the router's get the expert that every token takes.
template <int kLaneExperts>
__device__ __forceinline__ Chosen choose(const ExpertChoice& choice, int token) {
  const RouterMath& router = choice.router;
  Candidates<kLaneExperts> candidates(choice, token);
  int expert = router.experts;
  float own_score = 0;
#pragma unroll 1
  for (int k = 0; k < router.top_k; ++k) {
    float score = 0;
    const int best = candidates.take_best(score);
    if (k != lane_index()) continue;
    expert = best;
    own_score = score;
  }
  const float sum_of_chosen = warp_sum(own_score);
  return {expert, expert == router.experts
                      ? 1
                      : expert_weight(router, own_score, sum_of_chosen, choice.expert_factors, expert)};
}

// The first block brings near what choosing and looking up experts will read.
__device__ __forceinline__ void prefetch_router(const ExpertChoice& choice) {
  if (blockIdx.x != 0) return;
  prefetch_array(choice.matrices, 3 * choice.all_experts() * static_cast<int>(sizeof(MatrixView)));
  prefetch_array(choice.selection_bias, choice.router.experts * 4);
  prefetch_array(choice.expert_factors, choice.router.experts * 4);
}

}  // namespace nibble::cuda
