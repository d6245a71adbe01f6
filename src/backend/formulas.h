#pragma once

#include <cmath>
#include <limits>

#include "backend/sampling.h"
#include "models/blocks.h"

#ifdef __CUDACC__
#define NIBBLE_ANY_DEVICE __host__ __device__ __forceinline__
#else
#define NIBBLE_ANY_DEVICE inline
#endif

// The arithmetic of models/blocks.h on single numbers, for every device. How it is spread over lanes or threads is each
// backend's own. The CPU's vector kernels take only the constants: see cpu/kernels/simd.h.
namespace nibble {

// gelu(g) is g * sigmoid(kGeluSlope * (g + kGeluCubic * g^3)), as 1 + tanh(x) = 2 sigmoid(2x).
inline constexpr float kGeluSlope = 1.5957691216F;  // 2 sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.044715F;

// A cap of 0 is none.
NIBBLE_ANY_DEVICE float capped(float logit, float cap) { return cap == 0 ? logit : cap * tanhf(logit / cap); }

// Past 20 the two are the same float, and the exponential would soon overflow.
NIBBLE_ANY_DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

NIBBLE_ANY_DEVICE float query_temperature(const AttentionMath& math, int position) {
  const int periods = math.temperature_period == 0 ? 0 : (position + 1) / math.temperature_period;
  return 1 + math.temperature_gain * log1pf(static_cast<float>(periods));
}

// Where in a projected row the gate of a head's output is.
NIBBLE_ANY_DEVICE int gate_column(const AttentionMath& math, int head, int dim) {
  const int index = math.gate == OutputGate::per_head ? head : head * math.head_dim + dim;
  return math.q_width() + math.k_width() + math.v_width() + index;
}

// A softmax is still to be divided by the sum over all the experts.
NIBBLE_ANY_DEVICE float raw_expert_score(const RouterMath& router, float logit, float largest_logit) {
  return router.score == RouterScore::softmax ? expf(logit - largest_logit) : 1 / (1 + expf(-logit));
}

// `factors` may be null.
NIBBLE_ANY_DEVICE float expert_weight(const RouterMath& router, float score, float sum_of_chosen, const float* factors,
                                      int expert) {
  if (router.renormalize) score /= sum_of_chosen + std::numeric_limits<float>::min();  // sigmoids can all round to 0
  return score * router.scale * (factors == nullptr ? 1 : factors[expert]);
}

// The result stays finite, so that a token with an extreme penalty can still be the only one allowed.
NIBBLE_ANY_DEVICE float edited_logit(const LogitEdit& edit, float logit) {
  logit += edit.bias;
  logit = logit > 0 ? logit / edit.repetition_penalty : logit * edit.repetition_penalty;
  return fminf(fmaxf(logit - edit.penalty, -1e30F), 1e30F);
}

}  // namespace nibble
