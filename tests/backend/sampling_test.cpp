#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/rig.h"

namespace nibble::testing {
namespace {

constexpr int kHidden = 128;
constexpr int kRows = 64;

// Sorting makes the filters plain.
std::vector<double> chances_of(std::span<const float> logits, const TokenDraw& draw) {
  std::vector<float> sorted(logits.begin(), logits.end());
  std::ranges::sort(sorted, std::greater());
  const auto weight = [&](float logit) { return std::exp((double{logit} - sorted[0]) / draw.temperature); };
  const auto total = [&] {
    return std::accumulate(sorted.begin(), sorted.end(), 0.0, [&](double sum, float x) { return sum + weight(x); });
  };
  const auto keep = [&](float floor) { std::erase_if(sorted, [&](float logit) { return logit < floor; }); };
  if (draw.top_k > 0 && draw.top_k < std::ssize(sorted)) keep(sorted[draw.top_k - 1]);
  keep(*std::ranges::find_if(sorted.rbegin(), sorted.rend(), [&](float x) { return weight(x) >= draw.min_p; }));
  size_t last = 0;
  for (double left = total() * draw.top_p; last + 1 < sorted.size() && (left -= weight(sorted[last])) > 0;) ++last;
  keep(sorted[last]);
  const double sum = total();
  std::vector<double> chances;
  for (const float logit : logits) chances.push_back(logit >= sorted.back() ? weight(logit) / sum : 0);
  return chances;
}

// Tokens are counted in bins of a twentieth of the chance or more, once by number and once by logit.
void expect_counts(const std::vector<int>& counts, const std::vector<double>& chances) {
  const double draws = std::accumulate(counts.begin(), counts.end(), 0.0);
  std::vector<size_t> order(chances.size());
  std::iota(order.begin(), order.end(), 0);
  for (int pass = 0; pass < 2; ++pass) {
    double chance = 0;
    int count = 0;
    for (const size_t token : order) {
      ASSERT_TRUE(chances[token] > 0 || counts[token] == 0) << "token " << token << " is ruled out";
      chance += chances[token];
      count += counts[token];
      if (chance < 0.05) continue;
      EXPECT_NEAR(count, draws * chance, 5 * std::sqrt(draws * chance) + 1) << "up to token " << token;
      chance = 0;
      count = 0;
    }
    std::ranges::stable_sort(order, std::greater(), [&](size_t token) { return chances[token]; });
  }
}

// The first row of each step is greedy, and the second is not finite.
void check_draws(const Target& target, int vocab, bool ties) {
  Work work(target, kRows, kHidden);
  work.vocab = vocab;
  work.limits.output_rows = kRows;
  Rig rig(target, work);
  std::vector<float> weights = random_floats(int64_t{vocab} * kHidden, vocab, 0.25F);
  if (ties) std::fill(weights.begin() + int64_t{50} * kHidden, weights.end(), 0);
  const Feed input = rig.random_feed(kHidden);
  const LogitsOp op = {input.buffer, {}, rig.load_table(weights, kHidden)};
  Step step{.tokens = std::vector<int32_t>(kRows)};
  step.tokens[1] = Rig::kPoisonToken;
  for (int row = 0; row < kRows; ++row) {
    step.sequences.push_back({.first_row = row, .rows = 1});
    step.output_rows.push_back(row);
  }
  uint64_t random = 0;
  const std::vector<TokenDraw> draws = {{1},          {0.5F},          {2, 0.5F},   {0.6F, 0.9F},    {1, 1e-9F},
                                        {1, 1, 1},    {3, 1, 40},      {4, 1, 900}, {1, 1, 5000},    {1, 0.8F, 20},
                                        {1, 1, 0, 1}, {2, 1, 0, 0.1F}, {1e-5F},     {1e6F, 0.25F, 0}};
  for (const TokenDraw& draw : draws) {
    SCOPED_TRACE(fmt::format("at {}, p {}, k {}, min_p {}", draw.temperature, draw.top_p, draw.top_k, draw.min_p));
    std::vector<int> counts(vocab);
    for (int repeat = 0; repeat < 64; ++repeat) {
      step.draws.assign(kRows, draw);
      for (TokenDraw& one : step.draws) one.random = ++random;
      step.draws[0] = {};
      rig->run(step, [&] {
        input.issue();
        rig->logits(op);
      });
      for (const BestToken& drawn : rig->best_tokens().subspan(2)) ++counts.at(drawn.token);
    }
    const std::span<const float> logits = rig->all_logits().first(vocab);
    EXPECT_EQ(rig->best_tokens()[0].token, std::ranges::max_element(logits) - logits.begin());
    EXPECT_EQ(rig->best_tokens()[1].token, kNonFiniteLogits);
    expect_counts(counts, chances_of(logits, draw));
  }
}

TEST_P(Ops, DrawsFollowTheFilteredDistribution) {
  if (!Rig(target(), Work(target(), 1, kHidden))->draws_tokens()) GTEST_SKIP() << "the host samples for this device";
  for (const int vocab : {320, 1025, 128256}) {
    run_case(fmt::format("{} tokens", vocab), [&] { check_draws(target(), vocab, false); });
  }
  run_case("ties", [&] { check_draws(target(), 9000, true); });
}

}  // namespace
}  // namespace nibble::testing
