#pragma once

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/moe/routing.h"

// From a token's logits to its experts.
namespace nibble::cuda {

// A warp takes a token, and a lane every 32nd expert. The time is that of one warp's instructions, so the experts are
// ranked by quick scores, and only the chosen get exact ones.
template <int kLaneExperts>
struct Candidates {
  float logits[kLaneExperts];
  uint32_t ranks[kLaneExperts];  // 0 once chosen
  float most = -kInfinity;       // these two are for a softmax
  float normalizer = 1;

  __device__ __forceinline__ Candidates(const ExpertChoice& choice, int token) {
    const RouterMath& router = choice.router;
    const auto exists = [&](int i) { return i * kWarpLanes + lane_index() < router.experts; };
    float merits[kLaneExperts];
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      const int expert = min(i * kWarpLanes + lane_index(), router.experts - 1);
      logits[i] = __ldcg(&as<float>(choice.logits.at(token, expert)));
      merits[i] = choice.selection_bias == nullptr ? 0 : choice.selection_bias[expert];
    }
    if (router.logit_cap != 0) {
#pragma unroll
      for (float& logit : logits) logit = capped(logit, router.logit_cap);
    }
    if (router.score == RouterScore::softmax) {
      float total = 0;
#pragma unroll
      for (const float logit : logits) most = fmaxf(most, logit);
      most = warp_max(most);
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) total += exists(i) ? expf(logits[i] - most) : 0;
      normalizer = 1 / warp_sum(total);
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) merits[i] += expf(logits[i] - most) * normalizer;
    } else {
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) merits[i] += times_sigmoid(1, logits[i]);
    }
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      ranks[i] = exists(i) ? max(sort_key(choice.selection_bias == nullptr ? logits[i] : merits[i]), 1U) : 0;
    }
    if (router.groups > 1) keep_best_groups(router, merits);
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

  // Every lane gets the best expert left.
  __device__ __forceinline__ int take_best() {
    uint32_t rank = 0;
#pragma unroll
    for (const uint32_t one : ranks) rank = max(rank, one);
    int own = 0;
#pragma unroll
    for (int i = kLaneExperts - 1; i >= 0; --i) own = ranks[i] == rank ? i : own;
    const uint32_t candidate =
        rank == __reduce_max_sync(kAllLanes, rank) ? own * kWarpLanes + lane_index() : kMaxExperts;
    const auto best = static_cast<int>(__reduce_min_sync(kAllLanes, candidate));
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) ranks[i] = best - lane_index() == i * kWarpLanes ? 0 : ranks[i];
    return best;
  }

  // Each lane may ask for another expert's.
  __device__ __forceinline__ float score(const RouterMath& router, int expert) const {
    float logit = 0;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      const float one = __shfl_sync(kAllLanes, logits[i], expert);
      logit = expert / kWarpLanes == i ? one : logit;
    }
    return raw_expert_score(router, logit, most) * normalizer;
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
#pragma unroll 1
  for (int k = 0; k < router.top_k; ++k) {
    const int best = candidates.take_best();
    expert = k == lane_index() ? best : expert;
  }
  const float score = candidates.score(router, expert);
  const float own_score = expert == router.experts ? 0 : score;
  const float sum_of_chosen = warp_sum(own_score);
  return {expert, expert == router.experts
                      ? 1
                      : expert_weight(router, own_score, sum_of_chosen, choice.expert_factors, expert)};
}

// By a warp. Lane k writes the token's kth row, and gets it.
template <int kLaneExperts>
__device__ __forceinline__ Chosen write_choices(const ExpertChoice& choice, int token, bool padding) {
  Chosen chosen = choose<kLaneExperts>(choice, token);
  if (lane_index() >= choice.choices) return chosen;
  if (padding || (choice.some_absent && choice.matrices[chosen.expert].rows == 0)) chosen.expert = -1;
  choice.expert_of_row[token * choice.choices + lane_index()] = chosen.expert;
  choice.weight_of_row[token * choice.choices + lane_index()] = chosen.weight;
  return chosen;
}

// Calls body(kLaneExperts, as a type) with the fewest that will do.
template <class Body>
auto with_lane_experts(const RouterMath& router, const Body& body) {
  const int lane_experts = divide_up(router.experts, kWarpLanes);
  return lane_experts == 1   ? body(std::integral_constant<int, 1>())
         : lane_experts == 2 ? body(std::integral_constant<int, 2>())
         : lane_experts <= 8 ? body(std::integral_constant<int, 8>())
                             : body(std::integral_constant<int, kMaxExperts / kWarpLanes>());
}

// The first block brings near what choosing and looking up experts will read.
__device__ __forceinline__ void prefetch_router(const ExpertChoice& choice) {
  if (blockIdx.x != 0) return;
  prefetch_array(choice.matrices, 3 * choice.all_experts() * static_cast<int>(sizeof(MatrixView)));
  prefetch_array(choice.selection_bias, choice.router.experts * 4);
  prefetch_array(choice.expert_factors, choice.router.experts * 4);
}

}  // namespace nibble::cuda
