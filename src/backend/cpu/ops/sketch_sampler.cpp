#include "backend/cpu/ops/sketch_sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <queue>

#include "backend/formulas.h"

namespace nibble::cpu {
namespace {

// Between two looks at the bar, which rises as leaders are rescored.
constexpr size_t kLeadersAtOnce = 8;
constexpr double kLimitGrowth = 2;
// Only a token on the very edge of the nucleus is still unsure by then.
constexpr double kMaxLimit = 1e6;

// How far an estimate of mass must be from top_p: so many deviations, and so many arrivals that chance may have kept
// out of it. Even for a token on the edge, the odds against a wrong answer are then a million to one.
constexpr double kDeviations = 5;
constexpr double kMissedArrivals = 15;

std::vector<int32_t> at_least(std::span<const float> values, float bar) {
  constexpr size_t kRun = 64;
  std::vector<int32_t> found;
  for (size_t first = 0; first < values.size(); first += kRun) {
    const size_t end = std::min(first + kRun, values.size());
    int any = 0;
    for (size_t at = first; at < end; ++at) any |= values[at] >= bar ? 1 : 0;
    for (size_t at = first; any != 0 && at < end; ++at) {
      if (values[at] >= bar) found.push_back(static_cast<int32_t>(at));
    }
  }
  return found;
}

}  // namespace

std::optional<BestToken> SketchSampler::choose(SketchedLogits& logits, const Sampling& sampling,
                                               const SamplingRow& row) {
  if (!logits.bound(logits_)) return std::nullopt;
  constrain(logits_, sampling, row);
  source_ = &logits;
  edits_.assign(sampling.edits.begin() + row.first_edit, sampling.edits.begin() + row.first_edit + row.edits);
  std::ranges::sort(edits_, {}, &LogitEdit::token);
  rescored_.assign(logits_.size(), false);
  runners_.clear();

  const bool has_top_k = row.temperature != 0 && row.top_k > 0 && row.top_k < std::ssize(logits_);
  if (!rescore_leaders(has_top_k ? row.top_k : 1)) return std::nullopt;
  if (has_top_k) {
    const int32_t token = exact_.choose(logits_, row);
    return BestToken{token, logits_[token]};
  }
  const Runner best =
      std::ranges::max(runners_, {}, [](const Runner& one) { return std::pair(one.logit, -one.token); });
  return row.temperature == 0 ? BestToken{best.token, best.logit} : run_race(row, best.logit);
}

bool SketchSampler::rescore(std::span<const int32_t> tokens) {
  scratch_.resize(tokens.size());
  if (!source_->rescore(tokens, scratch_.data())) return false;
  for (size_t index = 0; index < tokens.size(); ++index) {
    const int32_t token = tokens[index];
    const auto edit = std::ranges::lower_bound(edits_, token, {}, &LogitEdit::token);
    const bool edited = edit != edits_.end() && edit->token == token;
    logits_[token] = edited ? edited_logit(*edit, scratch_[index]) : scratch_[index];
    rescored_[token] = true;
    runners_.push_back(
        {.token = token, .logit = logits_[token], .bound_weight = std::numeric_limits<float>::infinity()});
  }
  return true;
}

// Until the `count` largest values are all exact, and so is any that equals the last of them.
bool SketchSampler::rescore_leaders(size_t count) {
  std::vector<int32_t> tokens = leaders(logits_, count);
  std::erase_if(tokens, [&](int32_t token) { return logits_[token] == kForbidden; });
  if (!rescore(tokens)) return false;
  if (tokens.size() < count) return true;
  std::priority_queue<float, std::vector<float>, std::greater<>> best;  // the bar is on top
  for (const Runner& runner : runners_) best.push(runner.logit);

  std::vector<int32_t> rivals = at_least(logits_, best.top());
  std::erase_if(rivals, [&](int32_t token) { return rescored_[token]; });
  const auto bound = [&](int32_t token) { return logits_[token]; };
  std::ranges::make_heap(rivals, {}, bound);
  while (true) {
    for (tokens.clear(); tokens.size() < kLeadersAtOnce && !rivals.empty() && bound(rivals[0]) >= best.top();) {
      tokens.push_back(rivals[0]);
      std::ranges::pop_heap(rivals, {}, bound);
      rivals.pop_back();
    }
    if (tokens.empty()) return true;
    if (!rescore(tokens)) return false;
    for (const int32_t token : tokens) {
      best.push(logits_[token]);
      best.pop();
    }
  }
}

// A token that has not arrived at the speed of its bound has not at its own. So the race is known up to a limit of
// time, which grows until it takes in a winner: the first arrival that is in the nucleus.
std::optional<BestToken> SketchSampler::run_race(const SamplingRow& row, float most) {
  weights_ = logits_;
  kernels_->exponentiate(weights_.data(), std::ssize(weights_), most, 1 / row.temperature);
  race_.start(row.random, std::ssize(weights_));
  time_runners(0, most, row.temperature);
  const float floor = min_p_floor(row, most);
  float least = floor;  // that has not been ruled out
  std::vector<int32_t> tokens;
  std::vector<Runner> arrived;
  double limit = 8 / kernels_->sum(weights_.data(), std::ssize(weights_));
  for (; limit < kMaxLimit; limit *= kLimitGrowth) {
    tokens.clear();
    std::ranges::copy_if(race_.arrivals(weights_, limit), std::back_inserter(tokens),
                         [&](int32_t token) { return !rescored_[token] && logits_[token] >= floor; });
    const size_t first = runners_.size();
    if (!rescore(tokens)) break;
    for (Runner& runner : std::span(runners_).subspan(first)) runner.bound_weight = weights_[runner.token];
    time_runners(first, most, row.temperature);

    arrived.clear();
    for (Runner& runner : runners_) {
      runner.chance = -std::expm1(-limit * runner.bound_weight);
      if (runner.time < limit) arrived.push_back(runner);
    }
    std::ranges::sort(arrived, {}, [](const Runner& one) { return std::pair(one.time, one.token); });
    for (const Runner& runner : arrived) {
      if (runner.logit < least) continue;
      const Nucleus found =
          row.top_p >= 1 || runner.logit == most ? Nucleus::inside : place(runner.logit, floor, row.top_p, limit);
      if (found == Nucleus::inside) return BestToken{runner.token, runner.logit};
      if (found == Nucleus::unsure) break;
      least = std::nextafter(runner.logit, -kForbidden);
    }
  }
  return std::nullopt;
}

void SketchSampler::time_runners(size_t first, float most, float temperature) {
  const std::span runners = std::span(runners_).subspan(first);
  scratch_.resize(runners.size());
  std::ranges::transform(runners, scratch_.begin(), &Runner::logit);
  kernels_->exponentiate(scratch_.data(), std::ssize(scratch_), most, 1 / temperature);
  for (size_t index = 0; index < runners.size(); ++index) {
    runners[index].weight = scratch_[index];
    runners[index].time = race_.time(runners[index].token, scratch_[index]);
  }
}

// A token is in the nucleus if the likelier ones weigh less than top_p of all. The bounds are far too loose to sum. But
// the runners are a random sample with known chances, which gives an unbiased estimate (Horvitz-Thompson) however the
// sketch's errors are correlated. One more arrival would add at most 1 / limit to a mass.
SketchSampler::Nucleus SketchSampler::place(float logit, float floor, double top_p, double limit) const {
  double excess = 0;
  double variance = 0;
  for (const Runner& runner : runners_) {
    if (runner.logit < floor) continue;
    const double term = runner.weight / runner.chance * (runner.logit > logit ? 1 - top_p : -top_p);
    excess += term;
    variance += term * term * (1 - runner.chance);
  }
  const double doubt = kDeviations * std::sqrt(variance) + kMissedArrivals / limit * (excess < 0 ? 1 - top_p : top_p);
  if (std::abs(excess) <= doubt) return Nucleus::unsure;
  return excess < 0 ? Nucleus::inside : Nucleus::outside;
}

}  // namespace nibble::cpu
