#pragma once

#include "backend/cuda/kernels/attention/heads.cuh"

namespace nibble::cuda {

// Positions `first` to `last`, both included.
struct PositionRange {
  int first = 0;
  int last = -1;

  constexpr bool has(int position) const { return position >= first && position <= last; }
};

// The running softmax of a warp's 16 queries, laid out as the tensor cores' sums: lane 4g + t has queries g and g + 8.
struct Softmax {
  float most[2] = {kLowestScore, kLowestScore};
  float total[2] = {};  // the lane's share, until finish()
  float decay[2];       // of the sums so far

  // Turns the scores of the next keys into weights.
  template <int kGroups>
  __device__ __forceinline__ void weigh(float (&scores)[kGroups][4], int first_key, const PositionRange (&visible)[2],
                                        const Attention& attention) {
    const float factor = cap(scores, attention);
    const bool hides = first_key < max(visible[0].first, visible[1].first) ||
                       first_key + 8 * kGroups - 1 > min(visible[0].last, visible[1].last);
    if (__any_sync(kAllLanes, hides)) {
      const int own = first_key + lane_index() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        const PositionRange keys{visible[i / 2 % 2].first - own, visible[i / 2 % 2].last - own};
        if (!keys.has(i / 4 * 8 + i % 2)) scores[i / 4][i % 4] = -kInfinity;
      }
    }
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const auto score = [&](int i) -> float& { return scores[i / 2][2 * query + i % 2]; };
      float highest[2] = {score(0), score(1)};
#pragma unroll
      for (int i = 2; i < 2 * kGroups; ++i) highest[i % 2] = fmaxf(highest[i % 2], score(i));
      const float now = fmaxf(most[query], quad_max(fmaxf(highest[0], highest[1])) * factor);
      decay[query] = fast_exp2(most[query] - now);
      most[query] = now;
      total[query] *= decay[query];
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        score(i) = fast_exp2(score(i) * factor - now);
        total[query] += score(i);
      }
    }
  }

  // Between weigh() and adding those keys' values. Deep into the keys, a new highest score is rare.
  template <int kGroups>
  __device__ __forceinline__ void decay_sums(float (&sums)[kGroups][4]) const {
    if (__all_sync(kAllLanes, decay[0] == 1 && decay[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) sums[i / 4][i % 4] *= decay[i / 2 % 2];
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (float& sum : total) sum = quad_sum(sum);
  }

 private:
  // Gives what the scores are still to be multiplied by.
  template <int kGroups>
  __device__ __forceinline__ static float cap(float (&scores)[kGroups][4], const Attention& attention) {
    const float limit = score_cap(attention);
    if (limit == 0) return score_factor(attention);
    const float slope = 2 * kLog2E * score_factor(attention) / limit;
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      float& score = scores[i / 4][i % 4];
      score = 1 - __fdividef(2, 1 + fast_exp2(slope * score));  // tanh
    }
    return limit;
  }
};

}  // namespace nibble::cuda
