#include "engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <random>

#include "base/numbers.h"
#include "engine/step_message.h"
#include "support/errors.h"

namespace nibble::testing {
namespace {

constexpr int kVocab = 50;
constexpr int32_t kPoison = 49;  // gives non-finite logits
constexpr int32_t kFatal = 48;   // breaks the device

uint64_t entry_for(uint64_t previous, int32_t token) { return mix_bits(previous * 31 + static_cast<uint64_t>(token)); }

// The next token depends on every entry that each mask can see, and an entry on all the tokens before it.
int32_t next_token(const std::vector<CacheGroup>& groups, int position, FunctionRef<uint64_t(size_t, int)> entry_at) {
  uint64_t digest = 0;
  for (size_t g = 0; g < groups.size(); ++g) {
    for (int seen = groups[g].mask.first_visible(position); seen <= position; ++seen) digest += entry_at(g, seen);
  }
  return static_cast<int32_t>(mix_bits(digest) % kFatal);
}

// Keeps its entries in real pages, so any page that is wrong, lost or shared too early changes the output.
// A token that it draws is the draw's top_k.
class PagedModel final : public Forward {
 public:
  PagedModel(MemoryPlan memory, bool overlaps) : memory_(std::move(memory)), overlaps_(overlaps) {
    for (const CacheGroup& group : memory_.groups) slots_.emplace_back(size_t{kPageTokens} * group.pages);
  }

  bool overlaps() const override { return overlaps_; }
  bool draws_tokens() const override { return overlaps_; }
  StepOutput finish() override { return {best_, logits_}; }

  void start(const Step& sent, bool with_logits) override {
    const std::vector<int32_t> words = encode_step(sent, with_logits);
    const auto bytes = std::as_bytes(std::span(words));
    const ReceivedStep received(Bytes(bytes.begin(), bytes.end()));
    const Step& step = received.step();
    EXPECT_LE(std::ssize(step.tokens), memory_.limits.tokens);
    EXPECT_LE(std::ssize(step.sequences), memory_.limits.sequences);
    EXPECT_LE(std::ssize(step.output_rows), memory_.limits.output_rows);
    if (std::ranges::count(step.tokens, kFatal) != 0) fail("the device fell off the bus");
    best_.clear();
    for (const StepSequence& sequence : step.sequences) run(step, sequence);
    logits_.assign(received.with_logits() ? best_.size() * kVocab : 0, 0);
    for (size_t row = 0; row < logits_.size() / kVocab; ++row) {
      logits_[row * kVocab + std::max(best_[row].token, 0)] = 5;
    }
    for (size_t row = 0; row < sent.draws.size(); ++row) {
      if (sent.draws[row].temperature != 0) best_.at(row).token = sent.draws[row].top_k;
    }
  }

 private:
  void run(const Step& step, const StepSequence& sequence) {
    const auto slot = [&](size_t g, int position) -> uint64_t& {
      const PageTable& table = sequence.tables.at(g);
      const int index = position / kPageTokens - table.first;
      if (index < 0 || index >= std::ssize(table.pages)) fail("no page for position {}", position);
      return slots_[g].at(size_t{kPageTokens} * table.pages[index] + position % kPageTokens);
    };
    for (int i = 0; i < sequence.rows; ++i) {
      const int position = sequence.first_position + i;
      const int32_t token = step.tokens[sequence.first_row + i];
      const uint64_t entry = entry_for(position == 0 ? 0 : slot(0, position - 1), token);
      for (size_t g = 0; g < slots_.size(); ++g) slot(g, position) = entry;
      if (std::ranges::count(step.output_rows, sequence.first_row + i) == 0) continue;
      best_.push_back({token == kPoison ? kNonFiniteLogits : next_token(memory_.groups, position, slot)});
    }
  }

  MemoryPlan memory_;
  bool overlaps_;
  std::vector<std::vector<uint64_t>> slots_;
  std::vector<BestToken> best_;
  std::vector<float> logits_;
};

struct Outcome {
  std::vector<int32_t> tokens;
  std::vector<int> prompt_ranks;
  int cached_tokens = 0;
  std::string error;
};

class Rig {
 public:
  // With no spare pages, the cache holds just one sequence of the longest length.
  explicit Rig(const std::vector<Mask>& masks, int spare_pages = 200, bool overlaps = true)
      : memory_(plan_for(masks, spare_pages)),
        model_(memory_, overlaps),
        engine_(model_, pool_, memory_, {.vocab = kVocab}) {}

  Engine& engine() { return engine_; }

  std::future<Outcome> submit(Request request, float temperature = 0) {
    request.sampling.temperature = temperature;
    auto state = std::make_shared<std::pair<Outcome, std::promise<Outcome>>>();
    engine_.submit(std::move(request), [state](const Progress& progress) {
      Outcome& outcome = state->first;
      for (const ScoredToken& scored : progress.prompt) outcome.prompt_ranks.push_back(scored.rank);
      if (progress.token) outcome.tokens.push_back(progress.token->token);
      outcome.cached_tokens += progress.cached_tokens;
      outcome.error = progress.error;
      if (progress.finish) state->second.set_value(outcome);
    });
    return state->second.get_future();
  }

  // Worked out with no pages and no batches.
  Outcome expected(const Request& request) const {
    Outcome outcome;
    std::vector<int32_t> tokens = request.prompt;
    std::vector<uint64_t> entries;
    for (int position = 0; position < std::ssize(tokens); ++position) {
      entries.push_back(entry_for(position == 0 ? 0 : entries.back(), tokens[position]));
      const int32_t next = next_token(memory_.groups, position, [&](size_t, int seen) { return entries[seen]; });
      if (position + 1 < std::ssize(request.prompt)) {
        if (request.prompt_logprobs) outcome.prompt_ranks.push_back(next == tokens[position + 1] ? 1 : 2);
      } else if (std::ssize(outcome.tokens) < request.max_tokens) {
        outcome.tokens.push_back(next);
        if (std::ranges::count(request.stop_tokens, next) == 0) tokens.push_back(next);
      }
    }
    return outcome;
  }

 private:
  static MemoryPlan plan_for(const std::vector<Mask>& masks, int spare_pages) {
    MemoryPlan memory{.limits = {.tokens = 40, .sequences = 6, .output_rows = 8, .context = 300}};
    for (const Mask& mask : masks) {
      memory.groups.push_back({mask, static_cast<int>(pages_held(mask, 300, 40)) + spare_pages});
    }
    return memory;
  }

  MemoryPlan memory_;
  PagedModel model_;
  ThreadPool pool_{1};
  Engine engine_;
};

constexpr Mask kCausal;
constexpr Mask kSliding{MaskKind::sliding, 24};
constexpr Mask kChunked{MaskKind::chunked, 40};

std::vector<int32_t> prompt_of(int length, int salt = 0) {
  std::vector<int32_t> prompt(length);
  for (int i = 0; i < length; ++i) prompt[i] = static_cast<int32_t>(mix_bits(i * 7 + salt) % kFatal);
  return prompt;
}

TEST(Engine, AnswersDoNotDependOnBatchingCachingOrPreemption) {
  const std::vector<std::vector<Mask>> models = {
      {kCausal}, {kSliding}, {kCausal, kSliding}, {kSliding, kChunked, kCausal}};
  EngineStats totals;
  for (uint32_t seed = 0; seed < 48; ++seed) {
    std::mt19937 random(seed);
    Rig rig(models[seed % 4], std::array{0, 5, 200}[seed % 3], seed / 12 % 2 == 0);
    std::vector<std::pair<Request, std::future<Outcome>>> running;
    for (int i = 0; i < 30; ++i) {
      Request request{.prompt = prompt_of(1 + static_cast<int>(random() % 200), static_cast<int>(random() % 3)),
                      .max_tokens = static_cast<int>(random() % 100)};
      request.sampling.temperature = 0;  // even one that is cancelled may live to draw kFatal
      if (random() % 4 == 0) request.prompt_logprobs = 0;
      if (random() % 2 == 0) request.stop_tokens = {7};
      if (random() % 5 == 0) rig.engine().cancel(rig.engine().submit(request, [](const Progress&) {}));
      running.emplace_back(request, rig.submit(request));
    }
    for (auto& [request, future] : running) {
      const Outcome outcome = future.get();
      ASSERT_EQ(outcome.error, "") << "seed " << seed;
      ASSERT_EQ(outcome.tokens, rig.expected(request).tokens) << "seed " << seed;
      ASSERT_EQ(outcome.prompt_ranks, rig.expected(request).prompt_ranks) << "seed " << seed;
    }
    const EngineStats stats = rig.engine().stats();
    EXPECT_EQ(stats.cache_usage, 0);
    totals.preemptions += stats.preemptions;
    totals.prefix_hit_tokens += stats.prefix_hit_tokens;
  }
  EXPECT_GT(totals.preemptions, 0);
  EXPECT_GT(totals.prefix_hit_tokens, 0);
}

TEST(Engine, AWindowNeedsOnlyItsOwnPagesForTheLongestSequence) {
  Rig rig({kSliding, kChunked}, 0);
  const Request request{.prompt = prompt_of(250), .max_tokens = 50};
  EXPECT_LE(pages_held(kSliding, 300, 40), 5);
  EXPECT_EQ(rig.submit(request).get().tokens, rig.expected(request).tokens);
  EXPECT_EQ(rig.engine().stats().preemptions, 0);
}

TEST(Engine, ReusesWholePagesOfAPrefixWithTheSameSalt) {
  Rig rig({kCausal, kSliding});
  EXPECT_EQ(rig.submit({.prompt = prompt_of(100)}).get().cached_tokens, 0);
  EXPECT_EQ(rig.submit({.prompt = prompt_of(70)}).get().cached_tokens, 64);
  EXPECT_EQ(rig.submit({.prompt = prompt_of(64)}).get().cached_tokens, 48);  // the last token's logits are needed
  EXPECT_EQ(rig.submit({.prompt = prompt_of(100), .cache_salt = "tenant"}).get().cached_tokens, 0);
}

TEST(Engine, TheDeviceDrawsForRequestsThatLeaveItsLogitsAlone) {
  Rig rig({kCausal});
  const Request greedy{.prompt = prompt_of(30), .max_tokens = 3};
  Request drawn = greedy;
  drawn.sampling.top_k = 9;
  Request penalized = drawn;
  penalized.sampling.presence_penalty = 0.01F;
  std::array outcomes = {rig.submit(drawn, 1), rig.submit(greedy), rig.submit(penalized, 0.01F)};
  EXPECT_EQ(outcomes[0].get().tokens, std::vector<int32_t>(3, 9));
  EXPECT_EQ(outcomes[1].get().tokens, rig.expected(greedy).tokens);
  EXPECT_EQ(outcomes[2].get().tokens, rig.expected(greedy).tokens);
}

TEST(Engine, NonFiniteLogitsEndOnlyTheirOwnRequest) {
  Rig rig({kCausal});
  const Request sound{.prompt = prompt_of(20)};
  std::future<Outcome> other = rig.submit(sound);
  const Outcome poisoned = rig.submit({.prompt = {1, 2, kPoison}}).get();
  EXPECT_NE(poisoned.error.find("non-finite logits at position 2"), std::string::npos) << poisoned.error;
  EXPECT_TRUE(poisoned.tokens.empty());
  EXPECT_EQ(other.get().tokens, rig.expected(sound).tokens);
}

TEST(Engine, ADeviceFailureEndsEveryRequestWithItsCause) {
  Rig rig({kCausal});
  EXPECT_NE(rig.submit({.prompt = {kFatal}}).get().error.find("fell off the bus"), std::string::npos);
  EXPECT_FALSE(rig.engine().healthy());
  EXPECT_NE(rig.submit({.prompt = {1}}).get().error.find("fell off the bus"), std::string::npos);
}

TEST(Engine, RefusesRequestsThatCannotRun) {
  Rig rig({kCausal});
  EXPECT_TRUE(fails_with([&] { rig.submit({}); }, {"empty"}));
  EXPECT_TRUE(fails_with([&] { rig.submit({.prompt = {kVocab}}); }, {"token 50", "vocabulary"}));
  EXPECT_TRUE(fails_with([&] { rig.submit({.prompt = prompt_of(290), .max_tokens = 11}); }, {"300", "290"}));
}

}  // namespace
}  // namespace nibble::testing
