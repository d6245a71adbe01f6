#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "engine/speculation/draft_policy.h"
#include "engine/speculation/lookup.h"

namespace nibble::testing {
namespace {

using Tokens = std::vector<int32_t>;

Tokens tokens_of(const Match& match) { return {match.continuation.begin(), match.continuation.end()}; }

TEST(TokenIndex, FindsTheLatestOfTheLongestMatches) {
  for (uint32_t seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const int shortest = 2 + static_cast<int>(seed % 2);
    const int longest = shortest + static_cast<int>(seed % 4);
    TokenIndex index;
    Tokens text;
    while (text.size() < 300) {
      text.push_back(static_cast<int32_t>(random() % 5));
      index.update(text, shortest);
      Match plain;
      for (int length = shortest; length <= longest; ++length) {
        for (int end = length; end < std::ssize(text); ++end) {
          if (std::equal(text.end() - length, text.end(), text.begin() + end - length)) {
            plain = {length, std::span(text).subspan(end)};
          }
        }
      }
      const Match found = index.find(text, text, longest, [](int) { return true; });
      ASSERT_EQ(found.length, plain.length) << "seed " << seed;
      ASSERT_EQ(tokens_of(found), tokens_of(plain)) << "seed " << seed;
    }
  }
}

TEST(ReplyCorpus, KeepsRecentRepliesApartByTheirSalts) {
  ReplyCorpus corpus(40, 2);
  corpus.add(Tokens{1, 2, 3, 4}, {1, 1});
  corpus.add(Tokens{1, 2, 9, 9, 9}, {2, 2});
  EXPECT_EQ(tokens_of(corpus.find(Tokens{7, 1, 2}, 5, 8, {1, 1})), (Tokens{3, 4}));
  EXPECT_EQ(tokens_of(corpus.find(Tokens{7, 1, 2}, 5, 2, {2, 2})), (Tokens{9, 9}));
  EXPECT_EQ(corpus.find(Tokens{7, 1, 2}, 5, 8, {3, 3}).length, 0);
  EXPECT_EQ(corpus.find(Tokens{3, 4}, 5, 8, {1, 1}).length, 0);
  corpus.add(Tokens(15, 5), {1, 1});
  EXPECT_EQ(corpus.find(Tokens{1, 2}, 5, 8, {1, 1}).length, 2);
  corpus.add(Tokens(15, 6), {1, 1});
  EXPECT_EQ(corpus.find(Tokens{1, 2}, 5, 8, {1, 1}).length, 0);
}

// A device on which each draft adds a share of a plain step's time, and a drafter with a true rate of acceptance.
class Simulation {
 public:
  static constexpr int kMostDrafts = 7;

  static double speedup(int drafts, double cost, double acceptance) {
    double tokens = 0;
    for (int count = 0; count <= drafts; ++count) tokens += std::pow(acceptance, count);
    return tokens / (1 + cost * drafts);
  }

  // Gives tokens for each plain step's time.
  double run(int steps, double cost, double acceptance) {
    double tokens = 0;
    double seconds = 0;
    for (int step = 0; step < steps; ++step) {
      const DraftOffer offer{kMostDrafts, seen_.rate(seen_by_all_.rate(0.7))};
      const int drafts = policy_.choose({&offer, 1}, 100, kMostDrafts);
      policy_.record(1, drafts, 100, 1 + cost * drafts);
      seconds += 1 + cost * drafts;
      ++tokens;
      for (int draft = 0; draft < drafts; ++draft, ++tokens) {
        const bool accepted = std::bernoulli_distribution(acceptance)(random_);
        seen_.observe(accepted, 24);
        seen_by_all_.observe(accepted, 256);
        if (!accepted) break;
      }
    }
    return tokens / seconds;
  }

 private:
  DraftPolicy policy_;
  Acceptance seen_;
  Acceptance seen_by_all_;
  std::mt19937 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must repeat
};

TEST(DraftPolicy, ComesNearTheBestFixedNumber) {
  for (const double cost : {0.03, 0.15, 0.4, 1.0}) {
    for (const double acceptance : {0.0, 0.3, 0.6, 0.9}) {
      double best = 0;
      for (int drafts = 0; drafts <= Simulation::kMostDrafts; ++drafts) {
        best = std::max(best, Simulation::speedup(drafts, cost, acceptance));
      }
      EXPECT_GT(Simulation().run(5000, cost, acceptance), (acceptance == 0 ? 0.98 : 0.92) * best)
          << cost << ", " << acceptance;
    }
  }
}

TEST(DraftPolicy, GivesADrafterThatWasFailingAnotherChance) {
  Simulation simulation;
  simulation.run(1000, 0.15, 0);
  simulation.run(1000, 0.15, 0.9);
  EXPECT_GT(simulation.run(1000, 0.15, 0.9), 2);
}

}  // namespace
}  // namespace nibble::testing
