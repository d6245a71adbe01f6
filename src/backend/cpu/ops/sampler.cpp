#include "backend/cpu/ops/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/formulas.h"
#include "base/numbers.h"

namespace nibble::cpu {
namespace {

constexpr float kForbidden = -std::numeric_limits<float>::infinity();
constexpr size_t kBlock = 256;  // sums run in float within a block, and in double over the blocks

float largest(std::span<const float> values) {
  float most = kForbidden;
#pragma omp simd reduction(max : most)
  for (size_t i = 0; i < values.size(); ++i) most = values[i] > most ? values[i] : most;
  return most;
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

}  // namespace

SampledToken Sampler::sample(std::span<const float> logits, const Sampling& sampling, const SamplingRow& row,
                             std::span<TopLogprob> top_logprobs) {
  const int32_t token = row.given_token != kAbsent ? row.given_token : choose(logits, sampling, row);
  if (row.logprobs == kAbsent) return {token};
  return score(logits, token, top_logprobs.subspan(row.first_logprob, row.logprobs));
}

// Of the tokens in one block whose logits reach `floor`.
float Sampler::block_mass(size_t start, float floor) const {
  const float* logits = logits_.data();
  const float* weights = weights_.data();
  const size_t end = std::min(start + kBlock, weights_.size());
  float mass = 0;
#pragma omp simd reduction(+ : mass)
  for (size_t token = start; token < end; ++token) {
    const float weight = weights[token];
    mass += logits[token] >= floor ? weight : 0;
  }
  return mass;
}

double Sampler::mass(float floor) const {
  double total = 0;
  for (size_t start = 0; start < weights_.size(); start += kBlock) total += block_mass(start, floor);
  return total;
}

// The token at which the running sum of those weights passes `target`.
int32_t Sampler::pick(float floor, double target) const {
  size_t chosen_block = 0;
  for (size_t start = 0; start < weights_.size(); start += kBlock) {
    const float block = block_mass(start, floor);
    if (block == 0) continue;
    chosen_block = start;
    if (target < block) break;
    target -= block;
  }
  int32_t chosen = 0;
  for (size_t token = chosen_block; token < std::min(chosen_block + kBlock, weights_.size()) && target >= 0; ++token) {
    if (logits_[token] < floor || weights_[token] == 0) continue;
    chosen = static_cast<int32_t>(token);
    target -= weights_[token];
  }
  return chosen;
}

void Sampler::weigh(float most, float temperature) {
  weights_ = logits_;
  kernels_->exponentiate(weights_.data(), std::ssize(weights_), most, 1 / temperature);
}

int32_t Sampler::choose(std::span<const float> logits, const Sampling& sampling, const SamplingRow& row) {
  logits_.assign(logits.begin(), logits.end());
  for (const LogitEdit& edit : std::span(sampling.edits).subspan(row.first_edit, row.edits)) {
    logits_[edit.token] = edited_logit(edit, logits_[edit.token]);
  }
  for (size_t token = 0; row.first_mask_word != kAbsent && token < logits_.size(); ++token) {
    if ((sampling.masks[row.first_mask_word + token / 32] >> (token % 32) & 1) == 0) logits_[token] = kForbidden;
  }
  const float most = largest(logits_);
  if (row.temperature == 0) return static_cast<int32_t>(std::ranges::find(logits_, most) - logits_.begin());

  weigh(most, row.temperature);
  float floor = std::min(most, most + row.temperature * std::log(row.min_p));
  if (row.top_k > 0 && row.top_k < std::ssize(logits_)) {
    floor = std::max(floor, logits_[leaders(logits_, row.top_k).back()]);
  }
  double remaining = mass(floor);
  const double nucleus = remaining * row.top_p;
  // Top-p without sorting: a token is in the nucleus if the likelier ones do not fill it. One that is not rules
  // out itself and all below it.
  for (uint64_t state = row.random;;) {
    state = mix_bits(state);
    const int32_t token = pick(floor, remaining * static_cast<double>(state >> 11) * 0x1p-53);
    if (row.top_p >= 1) return token;
    floor = std::nextafter(logits_[token], -kForbidden);
    remaining = mass(floor);
    if (remaining == 0 || remaining < nucleus) return token;
  }
}

SampledToken Sampler::score(std::span<const float> logits, int32_t token, std::span<TopLogprob> top) {
  const float most = largest(logits);
  logits_.assign(logits.begin(), logits.end());
  weigh(most, 1);
  const auto log_total = static_cast<float>(std::log(mass(kForbidden)));
  const auto logprob = [&](int32_t index) { return logits[index] - most - log_total; };

  std::ranges::transform(leaders(logits, top.size()), top.begin(),
                         [&](int32_t index) { return TopLogprob{index, logprob(index)}; });
  const auto ahead = std::ranges::count_if(logits, [own = logits[token]](float logit) { return logit > own; });
  return {token, logprob(token), 1 + static_cast<int>(ahead)};
}

}  // namespace nibble::cpu
