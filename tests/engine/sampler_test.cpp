#include "engine/sampler.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/errors.h"

namespace nibble::testing {
namespace {

// Five likely tokens, scattered over several blocks of a vocabulary whose other tokens are hopeless.
constexpr std::array<int32_t, 5> kLikely = {700, 3, 999, 256, 255};
constexpr std::array<double, 5> kChances = {0.4, 0.25, 0.2, 0.1, 0.05};

std::vector<float> likely_logits() {
  std::vector<float> logits(1000, -60);
  for (size_t i = 0; i < kLikely.size(); ++i) logits[kLikely[i]] = static_cast<float>(std::log(kChances[i]) + 7);
  return logits;
}

void expect_shares(const SamplingParams& sampling, std::array<double, 5> weights) {
  constexpr int kDraws = 8000;
  const std::vector<float> logits = likely_logits();
  std::vector<int> counts(logits.size());
  Sampler sampler;
  for (uint64_t seed = 0; seed < kDraws; ++seed) ++counts[sampler.sample(logits, {.sampling = sampling, .seed = seed})];
  const double total = weights[0] + weights[1] + weights[2] + weights[3] + weights[4];
  for (size_t i = 0; i < kLikely.size(); ++i) {
    const double share = weights[i] / total;
    EXPECT_NEAR(counts[kLikely[i]], kDraws * share, 4 * std::sqrt(kDraws * share * (1 - share))) << "token " << i;
  }
}

TEST(Sampler, FollowsTheDistribution) { expect_shares({}, kChances); }
TEST(Sampler, TemperatureSharpensIt) { expect_shares({.temperature = 0.5}, {0.16, 0.0625, 0.04, 0.01, 0.0025}); }
TEST(Sampler, TopKKeepsTheLeaders) { expect_shares({.top_k = 2}, {0.4, 0.25, 0, 0, 0}); }
TEST(Sampler, TopPKeepsTheTokenThatCrossesIt) { expect_shares({.top_p = 0.7F}, {0.4, 0.25, 0.2, 0, 0}); }
TEST(Sampler, TopPCountsWhatTopKLeft) { expect_shares({.top_p = 0.7F, .top_k = 3}, {0.4, 0.25, 0, 0, 0}); }
TEST(Sampler, ATinyTopPIsGreedy) { expect_shares({.top_p = 1e-9F}, {1, 0, 0, 0, 0}); }
TEST(Sampler, MinPIsRelativeToTheBest) { expect_shares({.min_p = 0.2F}, {0.4, 0.25, 0.2, 0.1, 0}); }

TEST(Sampler, PenaltiesCountWhatVllmCounts) {
  const std::vector<float> logits = {4, 3, 2.5, 1};
  const std::vector<int32_t> tokens = {0, 1, 1};  // a prompt of one token, and two of output
  Sampler sampler;
  const auto greedy = [&](SamplingParams sampling) {
    sampling.temperature = 0;
    return sampler.sample(logits, {.sampling = sampling, .tokens = tokens, .prompt_length = 1});
  };
  EXPECT_EQ(greedy({.presence_penalty = 2}), 0);
  EXPECT_EQ(greedy({.presence_penalty = -0.6F}), 0);
  EXPECT_EQ(greedy({.frequency_penalty = -0.6F}), 1);
  EXPECT_EQ(greedy({.repetition_penalty = 2}), 2);
  EXPECT_EQ(greedy({.logit_bias = {{3, 3.5F}}}), 3);
}

TEST(Sampler, ObeysMasksAndSaysWhenNothingIsLeft) {
  const std::vector<float> logits = likely_logits();
  const std::vector<uint32_t> only_3_and_40 = {1U << 3, 1U << 8};
  const SamplingParams sampling;
  const auto sample = [&](const std::vector<int32_t>& forbidden) {
    return Sampler().sample(logits, {.sampling = sampling, .allowed = only_3_and_40, .forbidden = forbidden});
  };
  EXPECT_EQ(sample({}), 3);
  EXPECT_EQ(sample({3}), 40);
  EXPECT_EQ(sample({3, 40}), 3);
  const std::vector<uint32_t> nothing = {0};
  EXPECT_TRUE(fails_with([&] { Sampler().sample(logits, {.sampling = sampling, .allowed = nothing}); }, {"no token"}));
}

TEST(Sampler, ScoresByTheRawDistribution) {
  const ScoredToken scored = Sampler().score(likely_logits(), kLikely[3], 2);
  EXPECT_NEAR(scored.logprob, std::log(0.1), 2e-6);
  EXPECT_EQ(scored.rank, 4);
  ASSERT_EQ(scored.top.size(), 2);
  EXPECT_EQ(scored.top[0].token, kLikely[0]);
  EXPECT_NEAR(scored.top[1].logprob, std::log(0.25), 2e-6);
}

}  // namespace
}  // namespace nibble::testing
