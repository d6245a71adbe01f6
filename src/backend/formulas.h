#pragma once

#include <cmath>
#include <limits>

#include "backend/sampling.h"
#include "plan/program/ops.h"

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

NIBBLE_ANY_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

NIBBLE_ANY_DEVICE float query_temperature(const AttentionMath& math, int position) {
  const int periods = math.temperature_period == 0 ? 0 : (position + math.temperature_offset) / math.temperature_period;
  return 1 + math.temperature_gain * log1pf(static_cast<float>(periods));
}

// What a pair turns by. `shifts` are a RowPlace's.
NIBBLE_ANY_DEVICE float rope_angle(const Rotary& rotary, const float* frequencies, int pair, int position,
                                   const int32_t* shifts) {
  if (rotary.by_axis) position += shifts[static_cast<int>(frequencies[rotary.pairs + pair])];
  return static_cast<float>(position) * frequencies[pair];
}

// Of a RescaleOp. A NaN passes through.
NIBBLE_ANY_DEVICE float rescaled(float value, int col, const float* offsets, const float* factors, const float* low,
                                 const float* high) {
  if (offsets != nullptr) value -= offsets[col];
  if (factors != nullptr) value *= factors[col];
  if (low != nullptr && value < *low) value = *low;
  return high != nullptr && value > *high ? *high : value;
}

// Where in a projected row the gate of a head's output is.
NIBBLE_ANY_DEVICE int gate_column(const AttentionMath& math, int head, int dim) {
  if (math.gate == OutputGate::after_query) return head * math.q_stride() + math.head_dim + dim;
  const int index = math.gate == OutputGate::per_head ? head : head * math.head_dim + dim;
  return math.q_width() + math.k_width() + math.v_width() + index;
}

NIBBLE_ANY_DEVICE float gate_factor(const AttentionMath& math, float gate) {
  return math.sigmoid_gate ? sigmoid(gate) : softplus(gate);
}

// Where a head's q, k or v is in a projected row, and among the convolution's channels.
struct HeadColumns {
  int column = 0;
  int channel = 0;
};

NIBBLE_ANY_DEVICE int key_head_start(const RecurrentMath& math, int key_head) {
  return 2 * key_head * (math.key_dim + math.ratio() * math.value_dim);
}

NIBBLE_ANY_DEVICE HeadColumns q_columns(const RecurrentMath& math, int key_head) {
  const int channel = key_head * math.key_dim;
  return {math.by_key_head ? key_head_start(math, key_head) : channel, channel};
}

NIBBLE_ANY_DEVICE HeadColumns k_columns(const RecurrentMath& math, int key_head) {
  const int channel = math.key_width() + key_head * math.key_dim;
  return {math.by_key_head ? key_head_start(math, key_head) + math.key_dim : channel, channel};
}

NIBBLE_ANY_DEVICE HeadColumns v_columns(const RecurrentMath& math, int head) {
  const int channel = 2 * math.key_width() + head * math.value_dim;
  if (!math.by_key_head) return {channel, channel};
  return {key_head_start(math, head / math.ratio()) + 2 * math.key_dim + head % math.ratio() * math.value_dim, channel};
}

NIBBLE_ANY_DEVICE int z_column(const RecurrentMath& math, int head) {
  return v_columns(math, head).column + (math.by_key_head ? math.ratio() * math.value_dim : math.value_width());
}

// What a token does to a head's state: the logarithm of its decay, and the factor of u.
struct StateUpdate {
  float log_decay = 0;
  float strength = 0;
};

NIBBLE_ANY_DEVICE StateUpdate state_update(const RecurrentMath& math, const float* gates, int head, float log_rate,
                                           float step_bias) {
  const int run = math.by_key_head ? math.ratio() : math.value_heads;
  const int first = head / run * run + head;
  const float step =
      fminf(fmaxf(softplus(gates[math.delta() ? first + run : head] + step_bias), math.min_step), math.max_step);
  return {-expf(log_rate) * step, math.delta() ? sigmoid(gates[first]) : step};
}

// What a delta net's q or k is multiplied by, given the sum of its squares.
NIBBLE_ANY_DEVICE float unit_factor(const RecurrentMath& math, float squares, bool query) {
  if (!math.delta()) return 1;
  return 1 / sqrtf((squares + 1e-6F) * (query ? static_cast<float>(math.key_dim) : 1));
}

// The last position before `end` that a row of the convolution's history holds. It may be negative.
NIBBLE_ANY_DEVICE int history_position(int taps, int row, int end) { return end - 1 - (end - 1 + taps - row) % taps; }

// A softmax is still to be divided by the sum over all the experts.
NIBBLE_ANY_DEVICE float raw_expert_score(const RouterMath& router, float logit, float largest_logit) {
  return router.score == RouterScore::softmax ? expf(logit - largest_logit) : sigmoid(logit);
}

// `factors` may be null.
NIBBLE_ANY_DEVICE float expert_weight(const RouterMath& router, float score, float sum_of_chosen, const float* factors,
                                      int expert) {
  if (router.renormalize) score /= sum_of_chosen + std::numeric_limits<float>::min();  // sigmoids can all round to 0
  return score * router.scale * (factors == nullptr ? 1 : factors[expert]);
}

// From the best row of a drafter's head. A drafter's non-finite logits only make a bad draft.
NIBBLE_ANY_DEVICE int32_t draft_token(int32_t best, const float* offsets) {
  if (best == kNonFiniteLogits) return 0;
  return best + (offsets == nullptr ? 0 : static_cast<int32_t>(offsets[best]));
}

// Of any kind but the token.
NIBBLE_ANY_DEVICE int embed_key(EmbedKey kind, int position, int second_segment) {
  if (kind == EmbedKey::position) return position;
  return second_segment != 0 && position >= second_segment ? 1 : 0;
}

// One column of the rows from `first` to `last`. NaN passes through to where it is reported.
template <class ValueAt>
NIBBLE_ANY_DEVICE float pooled_value(Pooling kind, int first, int last, const ValueAt& value_at) {
  float result = value_at(kind == Pooling::last ? last : first);
  if (kind == Pooling::first || kind == Pooling::last) return result;
  for (int row = first + 1; row <= last; ++row) {
    const float value = value_at(row);
    result = kind == Pooling::mean ? result + value : fmaxf(result, value) + 0 * (result + value);
  }
  return kind == Pooling::mean ? result / static_cast<float>(last - first + 1) : result;
}

// The result stays finite, so that a token with an extreme penalty can still be the only one allowed.
NIBBLE_ANY_DEVICE float edited_logit(const LogitEdit& edit, float logit) {
  logit += edit.bias;
  logit = logit > 0 ? logit / edit.repetition_penalty : logit * edit.repetition_penalty;
  return fminf(fmaxf(logit - edit.penalty, -1e30F), 1e30F);
}

}  // namespace nibble
