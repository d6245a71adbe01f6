#include "backend/cpu/ops/sampler.h"

#include <algorithm>
#include <cmath>

#include "backend/formulas.h"
#include "base/numbers.h"

namespace nibble::cpu {
namespace {

constexpr size_t kBlock = 256;  // sums run in float within a block, and in double over the blocks

float largest(std::span<const float> values) {
  float most = kForbidden;
#pragma omp simd reduction(max : most)
  for (size_t i = 0; i < values.size(); ++i) most = values[i] > most ? values[i] : most;
  return most;
}

}  // namespace

BestToken first_largest(const Kernels& kernels, std::span<const float> logits) {
  constexpr int64_t kRun = 1024;
  int64_t best_run = 0;
  float best = logits[0];
  for (int64_t run = 0; run < std::ssize(logits); run += kRun) {
    const float largest = kernels.largest(&logits[run], std::min(kRun, std::ssize(logits) - run));
    if (std::isnan(largest)) return {kNonFiniteLogits, largest};
    if (largest > best) best_run = run;
    best = std::max(best, largest);
  }
  return {static_cast<int32_t>(std::find(logits.begin() + best_run, logits.end(), best) - logits.begin()), best};
}

std::vector<int32_t> leaders(std::span<const float> values, size_t count) {
  const auto ahead = [&](int32_t a, int32_t b) { return values[a] != values[b] ? values[a] > values[b] : a < b; };
  std::vector<int32_t> heap;  // the last of them on top
  for (size_t start = 0; count > 0 && start < values.size(); start += kBlock) {
    const size_t end = std::min(start + kBlock, values.size());
    if (heap.size() == count && largest(values.subspan(start, end - start)) <= values[heap.front()]) continue;
    for (size_t index = start; index < end; ++index) {
      if (heap.size() == count) {
        if (values[index] <= values[heap.front()]) continue;
        std::ranges::pop_heap(heap, ahead);
        heap.pop_back();
      }
      heap.push_back(static_cast<int32_t>(index));
      std::ranges::push_heap(heap, ahead);
    }
  }
  std::ranges::sort_heap(heap, ahead);
  return heap;
}

void constrain(std::span<float> logits, const Sampling& sampling, const SamplingRow& row) {
  for (const LogitEdit& edit : std::span(sampling.edits).subspan(row.first_edit, row.edits)) {
    logits[edit.token] = edited_logit(edit, logits[edit.token]);
  }
  for (size_t token = 0; row.first_mask_word != kAbsent && token < logits.size(); ++token) {
    if ((sampling.masks[row.first_mask_word + token / 32] >> (token % 32) & 1) == 0) logits[token] = kForbidden;
  }
}

float min_p_floor(const SamplingRow& row, float most) {
  return std::min(most, most + row.temperature * std::log(row.min_p));
}

SampledToken Sampler::sample(std::span<const float> logits, const Sampling& sampling, const SamplingRow& row,
                             std::span<TopLogprob> top_logprobs) {
  int32_t token = row.given_token;
  if (token == kAbsent) {
    constrained_.assign(logits.begin(), logits.end());
    constrain(constrained_, sampling, row);
    token = choose(constrained_, row);
  }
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

// The first of those tokens to arrive, given their mass.
int32_t Sampler::winner(float floor, double mass) {
  for (double limit = 4 / mass;; limit *= 4) {
    std::pair<double, int32_t> first = {limit, kAbsent};
    for (const int32_t token : race_.arrivals(weights_, limit)) {
      if (logits_[token] >= floor) first = std::min(first, {race_.time(token, weights_[token]), token});
    }
    if (first.second != kAbsent) return first.second;
  }
}

void Sampler::weigh(std::span<const float> logits, float most, float temperature) {
  logits_ = logits;
  weights_.assign(logits.begin(), logits.end());
  kernels_->exponentiate(weights_.data(), std::ssize(weights_), most, 1 / temperature);
}

int32_t Sampler::choose(std::span<const float> logits, const SamplingRow& row) {
  const float most = largest(logits);
  if (row.temperature == 0) return static_cast<int32_t>(std::ranges::find(logits, most) - logits.begin());

  weigh(logits, most, row.temperature);
  float floor = min_p_floor(row, most);
  if (row.top_k > 0 && row.top_k < std::ssize(logits)) {
    floor = std::max(floor, logits[leaders(logits, row.top_k).back()]);
  }
  if (races_) race_.start(row.random, std::ssize(logits));
  double remaining = mass(floor);
  const double nucleus = remaining * row.top_p;
  // Top-p without sorting: a token is in the nucleus if the likelier ones do not fill it. One that is not rules
  // out itself and all below it.
  for (uint64_t state = row.random;;) {
    state = mix_bits(state);
    const int32_t token =
        races_ ? winner(floor, remaining) : pick(floor, remaining * static_cast<double>(state >> 11) * 0x1p-53);
    if (row.top_p >= 1) return token;
    floor = std::nextafter(logits_[token], -kForbidden);
    remaining = mass(floor);
    if (remaining == 0 || remaining < nucleus) return token;
  }
}

SampledToken Sampler::score(std::span<const float> logits, int32_t token, std::span<TopLogprob> top) {
  const float most = largest(logits);
  weigh(logits, most, 1);
  const auto log_total = static_cast<float>(std::log(mass(kForbidden)));
  const auto logprob = [&](int32_t index) { return logits[index] - most - log_total; };

  std::ranges::transform(leaders(logits, top.size()), top.begin(),
                         [&](int32_t index) { return TopLogprob{index, logprob(index)}; });
  const auto ahead = std::ranges::count_if(logits, [own = logits[token]](float logit) { return logit > own; });
  return {token, logprob(token), 1 + static_cast<int>(ahead)};
}

}  // namespace nibble::cpu
