#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "backend/rig.h"
#include "parallel/thread_communicator.h"

namespace nibble::testing {
namespace {

constexpr int kStateWidth = 128;
constexpr int kSampledRows = 64;
constexpr int kSketchedVocab = 32771;
constexpr float kMasked = -std::numeric_limits<float>::infinity();

// Sorting makes the filters plain.
std::vector<double> chances_of(std::span<const float> logits, const SamplingRow& draw) {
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

// One rank's part of a random head. With `ties`, all but 50 tokens have the same logit.
class Head {
 public:
  Head(const Target& target, int vocab, bool ties, Communicator* comm = nullptr) : rig_(target, kSampledRows, comm) {
    std::vector<float> weights = random_floats(int64_t{vocab} * kStateWidth, vocab, 0.25F);
    if (ties) std::fill(weights.begin() + int64_t{50} * kStateWidth, weights.end(), 0);
    const Range own = comm == nullptr ? Range{0, vocab} : even_part(vocab, comm->size(), comm->rank());
    input_ = rig_.random_feed(kStateWidth);
    rig_.add(LogitsOp{.input = input_.buffer,
                      .head = rig_.load_table(
                          std::span(weights).subspan(own.first * kStateWidth, own.count * kStateWidth), kStateWidth),
                      .first_token = static_cast<int>(own.first),
                      .vocab = vocab});
  }

  Rig& rig() { return rig_; }
  Results inputs() { return rig_.read(input_); }

  static Step step_of(const std::vector<int32_t>& tokens) {
    Step step;
    for (const int32_t& token : tokens) {
      step.output_rows.push_back(static_cast<int32_t>(step.tokens.size()));
      step.add_sequence({&token, 1}, 0);
    }
    return step;
  }

  StepOutput run(const std::vector<int32_t>& tokens, const Sampling& sampling) {
    rig_->forward(step_of(tokens));
    return rig_.sample(sampling);
  }

 private:
  Rig rig_;
  Feed input_;
};

// Adds edits for `count` tokens, and with `allowed` above 0, a mask that keeps about that share.
void constrain(Sampling& sampling, SamplingRow& row, int vocab, int count, double allowed, std::mt19937& random) {
  std::uniform_real_distribution<float> between(0.5F, 2);
  row.first_edit = static_cast<int>(sampling.edits.size());
  row.edits = std::min(count, vocab);
  const std::vector<int32_t> order = shuffled(vocab, random());
  for (int i = 0; i < row.edits; ++i) {
    sampling.edits.push_back({order[i], between(random), between(random), between(random)});
  }
  if (allowed == 0) return;
  row.first_mask_word = static_cast<int>(sampling.masks.size());
  sampling.masks.resize(sampling.masks.size() + (vocab + 31) / 32);
  for (int token = 0; token < vocab; ++token) {
    if (token != order[0] && !std::bernoulli_distribution(allowed)(random)) continue;
    sampling.masks[row.first_mask_word + token / 32] |= 1U << token % 32;
  }
}

std::vector<float> constrained(std::span<const float> logits, const Sampling& sampling, const SamplingRow& row) {
  std::vector<float> values(logits.begin(), logits.end());
  for (const LogitEdit& edit : std::span(sampling.edits).subspan(row.first_edit, row.edits)) {
    const double biased = double{values[edit.token]} + edit.bias;
    values[edit.token] =
        static_cast<float>(biased * std::pow(edit.repetition_penalty, biased > 0 ? -1 : 1) - edit.penalty);
  }
  for (size_t token = 0; row.first_mask_word != kAbsent && token < values.size(); ++token) {
    if ((sampling.masks[row.first_mask_word + token / 32] >> token % 32 & 1) == 0) values[token] = kMasked;
  }
  return values;
}

// The first row of each step is greedy, and the second is not finite. Only the last step asks for logits, as that
// keeps a CPU from its sketch.
void check_draws(const Target& target, int vocab, bool ties, double allowed = 0, int steps = 64) {
  Head head(target, vocab, ties);
  std::vector<int32_t> tokens(kSampledRows);
  tokens[1] = Rig::kPoisonToken;
  std::mt19937 random(vocab);
  const std::vector<SamplingRow> draws = {{1},          {0.5F},          {2, 0.5F},   {0.6F, 0.9F},    {1, 1e-9F},
                                          {1, 1, 1},    {3, 1, 40},      {4, 1, 900}, {1, 1, 5000},    {1, 0.8F, 20},
                                          {1, 1, 0, 1}, {2, 1, 0, 0.1F}, {1e-5F},     {1e6F, 0.25F, 0}};
  for (SamplingRow draw : draws) {
    SCOPED_TRACE(fmt::format("at {}, p {}, k {}, min_p {}", draw.temperature, draw.top_p, draw.top_k, draw.min_p));
    Sampling sampling;
    if (allowed != 0) constrain(sampling, draw, vocab, 100, allowed, random);
    const std::vector<LogitEdit> edits = sampling.edits;
    const std::vector<uint32_t> mask = sampling.masks;
    sampling.rows = {{}, draw};
    while (sampling.rows.size() < kSampledRows) {
      sampling.rows.push_back(draw);
      sampling.rows.back().first_edit = static_cast<int>(sampling.edits.size());
      sampling.edits.insert(sampling.edits.end(), edits.begin(), edits.end());
      if (!mask.empty()) sampling.rows.back().first_mask_word = static_cast<int>(sampling.masks.size());
      sampling.masks.insert(sampling.masks.end(), mask.begin(), mask.end());
    }
    std::vector<int> counts(vocab);
    StepOutput output;
    for (int step = 1; step <= steps; ++step) {
      sampling.rows[0].wants_logits = step == steps;
      for (SamplingRow& row : sampling.rows) row.random = random();
      output = head.run(tokens, sampling);
      for (const SampledToken& drawn : output.tokens.subspan(2)) ++counts.at(drawn.token);
    }
    EXPECT_EQ(output.tokens[0].token, std::ranges::max_element(output.logits) - output.logits.begin());
    EXPECT_EQ(output.tokens[1].token, kNonFiniteLogits);
    expect_counts(counts, chances_of(constrained(output.logits, sampling, draw), draw));
  }
}

// Short of its sketch, a CPU's sampling has no regime past a few blocks of tokens.
TEST_P(Ops, DrawsFollowTheFilteredDistribution) {
  if (!target().gpu() && target().device != DeviceKind::cpu && target().precision == Precision::fast) {
    GTEST_SKIP() << "float32 covers this";
  }
  const int large = target().gpu() ? 128256 : 600;
  for (const int vocab : {320, 1025, large}) {
    run_case(fmt::format("{} tokens", vocab), [&] { check_draws(target(), vocab, false); });
  }
  run_case("ties", [&] { check_draws(target(), target().gpu() ? 9000 : 600, true); });
  run_case("edits and a mask", [&] { check_draws(target(), large, false, 0.3); });
  run_case("fewer allowed than top_k", [&] { check_draws(target(), large, false, 10.0 / large); });
}

bool has_sketch(const Target& target) {
  return target.precision == Precision::fast && target.instruction_set != "portable";
}

TEST_P(CpuOps, DrawsThroughTheSketchFollowTheFilteredDistribution) {
  if (!has_sketch(target())) GTEST_SKIP() << "there is no sketch";
  run_case("plain", [&] { check_draws(target(), kSketchedVocab, false, 0, 16); });
  run_case("edits and a mask", [&] { check_draws(target(), kSketchedVocab, false, 0.3, 4); });
}

// Drafts rely on this: their rows are sampled together, or again and again, and must give what each would alone. Some
// rows here are too much for the sketch.
void check_company(const Target& target, Communicator* comm, std::vector<int32_t>& expected) {
  Head head(target, 3 * kSketchedVocab, false, comm);
  std::mt19937 random(1);
  const std::vector<SamplingRow> draws = {{}, {0.7F, 0.9F}, {1}, {1, 0.8F, 20}, {1, 1, 50000}, {2, 1, 0, 0.1F}};
  Sampling sampling;
  std::vector<int32_t> tokens;
  for (int index = 0; index < 12; ++index) {
    SamplingRow row = draws[index % draws.size()];
    row.random = random();
    if (index >= 6) constrain(sampling, row, 3 * kSketchedVocab, 500, index % 2 == 0 ? 0.2 : 0, random);
    sampling.rows.push_back(row);
    tokens.push_back(index);
  }
  const auto check = [&](const StepOutput& output, size_t first) {
    for (size_t row = 0; row < output.tokens.size(); ++row) {
      if (first + row == expected.size()) expected.push_back(output.tokens[row].token);
      EXPECT_EQ(output.tokens[row].token, expected[first + row]) << "row " << first + row;
    }
  };
  check(head.run(tokens, sampling), 0);
  EXPECT_EQ(head.rig()->head_share_read(), 1);
  check(head.run(tokens, sampling), 0);
  EXPECT_EQ(head.rig()->head_share_read() < 1, comm == nullptr);
  check(head.rig().sample(sampling), 0);
  for (size_t row = 0; row < tokens.size(); ++row) {
    Sampling alone = sampling;
    alone.rows = {sampling.rows[row]};
    head.run({tokens[row]}, {std::vector<SamplingRow>(1)});
    EXPECT_LT(head.rig()->head_share_read(), 1);
    check(head.rig().sample(alone), row);
    alone.rows[0].logprobs = 0;
    check(head.rig().sample(alone), row);
  }
}

void expect_scores(std::span<const float> logits, const SampledToken& found, std::span<const TopLogprob> top) {
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t token) { return logits[token]; });
  double total = 0;
  for (const float logit : logits) total += std::exp(double{logit});
  EXPECT_NEAR(found.logprob, logits[found.token] - std::log(total), 1e-5);
  EXPECT_EQ(found.rank, 1 + std::ranges::count_if(logits, [&](float logit) { return logit > logits[found.token]; }));
  for (size_t place = 0; place < top.size(); ++place) {
    ASSERT_EQ(top[place].token, order[place]) << "in place " << place;
    ASSERT_NEAR(top[place].logprob, logits[order[place]] - std::log(total), 1e-5);
  }
}

// Rows that want different things share steps, whose sizes recur. Every rank calls this.
void check_mixed_rows(const Target& target, int vocab, bool ties, Communicator* comm) {
  Head head(target, vocab, ties, comm);
  std::mt19937 random(vocab);
  for (const int rows : {11, 1, 11, 3, 11}) {
    std::vector<int32_t> tokens;
    Sampling sampling;
    for (int index = 0; index < rows; ++index) {
      tokens.push_back(static_cast<int32_t>(random() % Rig::kTokens));
      SamplingRow row{.first_logprob = sampling.top_logprobs()};
      if (index % 2 == 0) constrain(sampling, row, vocab, index % 4 == 0 ? 5000 : 0, index % 3 == 0 ? 0 : 0.01, random);
      if (index % 3 != 1) row.logprobs = std::min(vocab, std::array{5, 0, 20, 1, 1500}[index % 5]);
      if (index == 5) row.given_token = vocab - 1;
      sampling.rows.push_back(row);
    }
    const std::span<const float> fetched =
        head.run(tokens, {std::vector<SamplingRow>(rows, {.wants_logits = true})}).logits;
    const Results logits = {{fetched.begin(), fetched.end()}, static_cast<size_t>(vocab)};
    const StepOutput output = head.run(tokens, sampling);
    for (int index = 0; index < rows && (comm == nullptr || comm->rank() == 0); ++index) {
      SCOPED_TRACE(fmt::format("row {} of {}", index, rows));
      const SamplingRow& row = sampling.rows[index];
      const std::vector<float> values = constrained(logits[index], sampling, row);
      const auto best = std::ranges::max_element(values) - values.begin();
      EXPECT_EQ(output.tokens[index].token, row.given_token != kAbsent ? row.given_token : best);
      if (row.logprobs == kAbsent) continue;
      expect_scores(logits[index], output.tokens[index], output.top_logprobs.subspan(row.first_logprob, row.logprobs));
    }
  }
}

void on_three_ranks(const std::function<void(Communicator&)>& body) {
  const std::vector<std::unique_ptr<Communicator>> comms = make_thread_communicators(3);
  std::vector<std::jthread> ranks;
  for (const std::unique_ptr<Communicator>& comm : comms) ranks.emplace_back([&] { body(*comm); });
}

TEST_P(CpuOps, ASeedGivesTheSameTokenWithAndWithoutTheSketch) {
  if (!has_sketch(target())) GTEST_SKIP() << "there is no sketch";
  std::vector<int32_t> expected;
  check_company(target(), nullptr, expected);
  on_three_ranks([&](Communicator& comm) { check_company(target(), &comm, expected); });
}

TEST_P(Ops, EditsAndMasksChooseAndRawLogitsScore) {
  for (const int vocab : {33, 1025, target().gpu() ? 262144 : 9000}) {
    run_case(fmt::format("{} tokens", vocab), [&] { check_mixed_rows(target(), vocab, false, nullptr); });
  }
  run_case("ties", [&] { check_mixed_rows(target(), 9000, true, nullptr); });
  run_case("ranks", [&] {
    for (const bool ties : {false, true}) {
      on_three_ranks([&](Communicator& comm) { check_mixed_rows(target(), 5000, ties, &comm); });
    }
  });
}

// Without a wait between the steps.
void check_feeds(const Target& target, Communicator* comm) {
  Head head(target, Rig::kTokens, false, comm);
  const std::vector<int32_t> first = {3, 4, 5, 6, 7};
  const std::vector<int32_t> given = {30, 2, 17, 9, 36};
  Sampling sampling;
  for (const int32_t token : given) sampling.rows.push_back({.given_token = token, .logprobs = 0});
  head.run({17, 1, 30}, {std::vector<SamplingRow>(3)});
  const Results expected = head.inputs();
  Step fed = Head::step_of({0, 1, 0});
  fed.feeds = {{0, 2}, {2, 0}};
  for (int repeat = 0; repeat < 3; ++repeat) {
    head.rig()->forward(Head::step_of(first));
    head.rig()->sample(sampling);
    head.rig()->forward(fed);
    const std::span<const SampledToken> tokens = head.rig()->output().tokens;
    EXPECT_TRUE(std::ranges::equal(tokens, std::span(given).first(comm == nullptr || comm->rank() == 0 ? 5 : 0), {},
                                   &SampledToken::token));
    EXPECT_EQ(head.inputs().values, expected.values);
  }
}

TEST_P(Ops, SampledTokensFeedTheNextStep) {
  if (!Rig(target(), 1)->asynchronous()) GTEST_SKIP() << "the host sees each token in time";
  check_feeds(target(), nullptr);
  on_three_ranks([](Communicator& comm) { check_feeds(target(), &comm); });
}

}  // namespace
}  // namespace nibble::testing
