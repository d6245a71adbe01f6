#include "engine/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/numbers.h"

namespace nibble {
namespace {

constexpr float kForbidden = -std::numeric_limits<float>::infinity();
constexpr float kMinTemperature = 1e-5F;
constexpr size_t kBlock = 256;  // sums run in float within a block, and in double over the blocks

// e^x for x <= 0, in a form that vectorizes. It is 0 below -87, and good to 2e-7 above.
inline float exp_non_positive(float x) {
  constexpr float kRounder = 0x1.8p23F;
  const float bounded = x < -87.0F ? -87.0F : x;
  const float shifted = bounded * 1.44269504F + kRounder;
  const float whole = shifted - kRounder;
  const float r = bounded - whole * 0.693359375F + whole * 2.12194440e-4F;
  const float series =
      1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
  const float power = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return x < -87.0F ? 0 : series * power;
}

float largest(std::span<const float> values) {
  float most = kForbidden;
#pragma omp simd reduction(max : most)
  for (size_t i = 0; i < values.size(); ++i) most = values[i] > most ? values[i] : most;
  return most;
}

void to_weights(std::span<float> values, float most, float inverse_temperature) {
  for (float& value : values) value = exp_non_positive((value - most) * inverse_temperature);
}

std::span<const float> block_at(std::span<const float> values, size_t start) {
  return values.subspan(start, std::min(kBlock, values.size() - start));
}

float block_mass(std::span<const float> weights, float floor) {
  float mass = 0;
#pragma omp simd reduction(+ : mass)
  for (size_t i = 0; i < weights.size(); ++i) mass += weights[i] >= floor ? weights[i] : 0;
  return mass;
}

// The sum of the weights that reach `floor`.
double mass(std::span<const float> weights, float floor) {
  double total = 0;
  for (size_t start = 0; start < weights.size(); start += kBlock) total += block_mass(block_at(weights, start), floor);
  return total;
}

// The indexes of the `count` largest values, largest first, and the lower index first among equals.
std::vector<int32_t> leaders(std::span<const float> values, size_t count) {
  const auto ahead = [&](int32_t a, int32_t b) { return values[a] != values[b] ? values[a] > values[b] : a < b; };
  std::vector<int32_t> heap;  // the last of them on top
  for (int32_t index = 0; count > 0 && index < std::ssize(values); ++index) {
    if (heap.size() == count) {
      if (values[index] <= values[heap.front()]) continue;
      std::ranges::pop_heap(heap, ahead);
      heap.pop_back();
    }
    heap.push_back(index);
    std::ranges::push_heap(heap, ahead);
  }
  std::ranges::sort_heap(heap, ahead);
  return heap;
}

bool penalizes(const SamplingParams& sampling) {
  return sampling.presence_penalty != 0 || sampling.frequency_penalty != 0 || sampling.repetition_penalty != 1;
}

uint64_t random_state(const Draw& draw) { return mix_bits(draw.seed) + draw.tokens.size() - draw.prompt_length; }

}  // namespace

bool adjusts_logits(const SamplingParams& sampling) { return penalizes(sampling) || !sampling.logit_bias.empty(); }

bool is_greedy(const SamplingParams& sampling) { return sampling.temperature < kMinTemperature; }

TokenDraw device_draw(const Draw& draw) {
  const SamplingParams& sampling = draw.sampling;
  return {is_greedy(sampling) ? 0 : sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p,
          random_state(draw)};
}

void Sampler::adjust(const Draw& draw) {
  const SamplingParams& sampling = draw.sampling;
  for (const auto& [token, bias] : sampling.logit_bias) values_[token] += bias;
  if (penalizes(sampling)) {
    // Twice the count in the output, plus one if the prompt has it.
    seen_.resize(values_.size());
    for (int i = 0; i < std::ssize(draw.tokens); ++i) {
      int32_t& seen = seen_[draw.tokens[i]];
      seen = i < draw.prompt_length ? seen | 1 : seen + 2;
    }
    for (const int32_t token : draw.tokens) {
      const int32_t seen = std::exchange(seen_[token], 0);
      if (seen == 0) continue;
      float& value = values_[token];
      value = value > 0 ? value / sampling.repetition_penalty : value * sampling.repetition_penalty;
      if (seen > 1) value -= sampling.presence_penalty + sampling.frequency_penalty * static_cast<float>(seen >> 1);
      value = std::clamp(value, -1e30F, 1e30F);
    }
  }
  for (size_t token = 0; !draw.allowed.empty() && token < values_.size(); ++token) {
    if (token / 32 >= draw.allowed.size() || (draw.allowed[token / 32] >> (token % 32) & 1) == 0) {
      values_[token] = kForbidden;
    }
  }
  if (!draw.forbidden.empty()) forbid_unless_alone(draw.forbidden);
}

// An output that its grammar has completed may end, however short it is.
void Sampler::forbid_unless_alone(std::span<const int32_t> tokens) {
  std::vector<std::pair<int32_t, float>> before;
  for (const int32_t token : tokens) {
    if (token >= 0 && token < std::ssize(values_)) {
      before.emplace_back(token, std::exchange(values_[token], kForbidden));
    }
  }
  if (largest(values_) != kForbidden) return;
  for (const auto& [token, value] : before) values_[token] = std::max(values_[token], value);
}

// The token at which the running sum of the weights that reach `floor` passes `target`.
int32_t Sampler::pick(float floor, double target) const {
  size_t chosen_block = 0;
  for (size_t start = 0; start < values_.size(); start += kBlock) {
    const float block = block_mass(block_at(values_, start), floor);
    if (block == 0) continue;
    chosen_block = start;
    if (target < block) break;
    target -= block;
  }
  int32_t chosen = 0;
  for (size_t token = chosen_block; token < chosen_block + block_at(values_, chosen_block).size() && target >= 0;
       ++token) {
    if (values_[token] < floor) continue;
    chosen = static_cast<int32_t>(token);
    target -= values_[token];
  }
  return chosen;
}

int32_t Sampler::sample(std::span<const float> logits, const Draw& draw) {
  const SamplingParams& sampling = draw.sampling;
  values_.assign(logits.begin(), logits.end());
  adjust(draw);
  const float most = largest(values_);
  if (most == kForbidden) fail("the request's constraints leave no token to choose");
  if (is_greedy(sampling)) return static_cast<int32_t>(std::ranges::find(values_, most) - values_.begin());

  to_weights(values_, most, 1 / sampling.temperature);
  float floor = std::clamp(sampling.min_p, std::numeric_limits<float>::min(), 1.0F);
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(values_)) {
    floor = std::max(floor, values_[leaders(values_, sampling.top_k).back()]);
  }
  double remaining = mass(values_, floor);
  const double nucleus = remaining * sampling.top_p;
  // Top-p without sorting: a token is in the nucleus if the likelier ones do not fill it. One that is not rules
  // out itself and all below it.
  for (uint64_t state = random_state(draw);;) {
    state = mix_bits(state);
    const int32_t token = pick(floor, remaining * static_cast<double>(state >> 11) * 0x1p-53);
    if (sampling.top_p >= 1) return token;
    floor = std::nextafter(values_[token], 2.0F);
    remaining = mass(values_, floor);
    if (remaining == 0 || remaining < nucleus) return token;
  }
}

ScoredToken Sampler::score(std::span<const float> logits, int32_t token, int alternatives) {
  const float most = largest(logits);
  values_.assign(logits.begin(), logits.end());
  to_weights(values_, most, 1);
  const auto log_total = static_cast<float>(std::log(mass(values_, 0)));
  const auto logprob = [&](int32_t index) { return logits[index] - most - log_total; };

  ScoredToken scored{.token = token, .logprob = logprob(token)};
  scored.rank =
      1 + static_cast<int>(std::ranges::count_if(logits, [own = logits[token]](float logit) { return logit > own; }));
  for (const int32_t index : leaders(logits, static_cast<size_t>(alternatives))) {
    scored.top.push_back({index, logprob(index)});
  }
  return scored;
}

}  // namespace nibble
