#include "engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <future>
#include <map>
#include <numeric>
#include <random>

#include "base/numbers.h"
#include "engine/ranks/message.h"
#include "engine/replicas.h"
#include "support/errors.h"

namespace nibble::testing {
namespace {

constexpr int kVocab = 51;
constexpr int32_t kPoison = 49;  // gives non-finite logits
constexpr int32_t kFatal = 48;   // breaks the device
constexpr int32_t kStuck = 50;   // hangs it

uint64_t entry_for(uint64_t previous, int32_t token) { return mix_bits(previous * 31 + static_cast<uint64_t>(token)); }

// The next token depends on every entry that each mask can see, and an entry on all the tokens before it.
int32_t next_token(const std::vector<Mask>& groups, int position, FunctionRef<uint64_t(size_t, int)> entry_at) {
  uint64_t digest = 0;
  for (size_t g = 0; g < groups.size(); ++g) {
    for (int seen = groups[g].first_visible(position); seen <= position; ++seen) digest += entry_at(g, seen);
  }
  return static_cast<int32_t>(mix_bits(digest) % kFatal);
}

// Keeps its entries in real pages of one pool, so any page that is wrong, lost or shared too early changes the output.
// A row with a temperature gets its best token plus a random number. It is its own draft model, with some slips.
class PagedModel final : public ModelRunner {
 public:
  PagedModel(MemoryPlan memory, bool asynchronous)
      : memory_(std::move(memory)),
        asynchronous_(asynchronous),
        pages_(memory_.pages),
        host_pages_(memory_.host_pages) {}

  bool asynchronous() const override { return asynchronous_; }
  StepOutput output() override { return {sampled_}; }
  std::span<const int32_t> drafts() override { return drafts_; }

  void start(const Step& step) override {
    started_.push_back(serialize(step));
    most_in_flight = std::max(most_in_flight.load(), started_.size());
  }

  void forward(const Step& sent) override {
    if (memory_.pipelined() && sent.pass == Pass::model) {
      ASSERT_TRUE(!started_.empty() && started_.front() == serialize(sent));
      started_.pop_front();
    }
    auto step = deserialize<Step>(serialize(sent));
    EXPECT_LE(std::ssize(step.tokens), memory_.limits.tokens);
    EXPECT_LE(std::ssize(step.sequences), memory_.limits.sequences);
    EXPECT_LE(std::ssize(step.output_rows), memory_.limits.output_rows);
    EXPECT_TRUE(asynchronous_ || step.feeds.empty());
    if (std::ranges::count(step.tokens, kFatal) != 0) fail("the device fell off the bus");
    if (std::ranges::count(step.tokens, kStuck) != 0) std::this_thread::sleep_for(std::chrono::minutes(1));
    // Saves are made as late as a device may make them.
    finish_saves();
    saves_ = step.saves;
    if (step.awaits_saves) finish_saves();
    for (const PageCopy& copy : step.copies) pages_.at(copy.to) = pages_.at(copy.from);
    for (const PageMove& load : step.loads) pages_.at(load.page) = host_pages_.at(load.host_page);
    for (const TokenFeed& feed : step.feeds) {
      step.tokens.at(feed.row) = feed.drafted != 0 ? drafts_.at(feed.output) : sampled_.at(feed.output).token;
    }
    best_.clear();
    for (const StepSequence& sequence : step.sequences) run(step, sequence);
    if (step.pass != Pass::draft) return;
    drafts_.resize(step.first_draft);
    for (const int32_t best : best_) drafts_.push_back(best % 5 == 0 ? 1 : best);
  }

  void sample(const Sampling& sent) override {
    const auto sampling = deserialize<Sampling>(serialize(sent));
    ASSERT_EQ(sampling.rows.size(), best_.size());
    sampled_.clear();
    for (const SamplingRow& row : sampling.rows) {
      const int32_t best = best_[sampled_.size()];
      if (best == kNonFiniteLogits) {
        sampled_.push_back({best});
      } else if (row.given_token != kAbsent) {
        sampled_.push_back({.token = row.given_token, .rank = row.given_token == best ? 1 : 2});
      } else {
        sampled_.push_back({row.temperature == 0 ? best : drawn(best, row.random)});
      }
    }
  }

  static int32_t drawn(int32_t best, uint64_t random) {
    return static_cast<int32_t>((best + mix_bits(random) % 7) % kFatal);
  }

  std::atomic<size_t> most_in_flight = 0;

 private:
  void finish_saves() {
    for (const PageMove& save : std::exchange(saves_, {})) host_pages_.at(save.host_page) = pages_.at(save.page);
  }

  void run(const Step& step, const StepSequence& sequence) {
    const auto slot = [&](size_t g, int position) -> uint64_t& {
      const PageTable& table = step.tables.at(sequence.first_table + g);
      const int index = position / kPageTokens - table.first_page;
      if (index < 0 || index >= table.count) fail("no page for position {}", position);
      return pages_.at(step.pages.at(table.start + index))[position % kPageTokens];
    };
    // Groups store different values, so that one cannot pass for another.
    const auto entry_at = [&](size_t g, int position) { return slot(g, position) - g; };
    const std::vector<Mask>& groups = memory_.layout.groups;
    const auto state = [&](StateTable which) {
      const PageTable& table = step.tables.at(sequence.first_table + groups.size() + static_cast<int>(which));
      EXPECT_EQ(table.count, memory_.layout.state_pages);
      return std::span(step.pages).subspan(table.start, table.count);
    };
    const auto save = [&](StateTable which, uint64_t entry) {
      for (const int32_t page : state(which)) pages_.at(page).fill(entry++);
    };
    // A recurrent model's state is its last entry.
    const bool recurrent = memory_.layout.state_pages != 0 && step.pass == Pass::model;
    uint64_t entry = 0;
    if (recurrent && sequence.absorbed != 0) {
      entry = pages_.at(state(StateTable::before)[0])[0];
      for (uint64_t wanted = entry; const int32_t page : state(StateTable::before)) {
        EXPECT_EQ(pages_.at(page).back(), wanted++);
      }
    } else if (sequence.first_position != 0) {
      entry = entry_at(0, sequence.first_position - 1);
    }
    for (int i = 0; i < sequence.rows; ++i) {
      const int position = sequence.first_position + i;
      const int32_t token = step.tokens[sequence.first_row + i];
      if (position >= sequence.absorbed) entry = entry_for(entry, token);
      if (position + 1 == sequence.snapshot_end) save(StateTable::snapshot, entry);
      if (recurrent && position + 1 == sequence.kept_end()) save(StateTable::after, entry);
      for (size_t g = 0; g < groups.size(); ++g) slot(g, position) = entry + g;
      if (std::ranges::count(step.output_rows, sequence.first_row + i) == 0) continue;
      best_.push_back(token == kPoison ? kNonFiniteLogits : next_token(groups, position, entry_at));
    }
  }

  MemoryPlan memory_;
  bool asynchronous_;
  std::vector<std::array<uint64_t, kPageTokens>> pages_;
  std::vector<std::array<uint64_t, kPageTokens>> host_pages_;
  std::vector<PageMove> saves_;
  std::deque<Bytes> started_;
  std::vector<int32_t> best_;
  std::vector<int32_t> drafts_;
  std::vector<SampledToken> sampled_;
};

// Allows every token, but first calls `hook` with the number of masks so far.
struct ScriptedFilter final : TokenFilter {
  explicit ScriptedFilter(std::function<void(int)> script) : hook(std::move(script)) {}

  std::span<const uint32_t> allowed() override {
    EXPECT_EQ(std::ssize(accepted), calls);
    hook(calls++);
    return {};
  }
  void accept(int32_t token) override { accepted.push_back(token); }

  std::function<void(int)> hook;
  int calls = 0;
  std::vector<int32_t> accepted;
};

struct Outcome {
  std::vector<int32_t> tokens;
  std::vector<int> prompt_ranks;
  int cached_tokens = 0;
  std::string error;
};

struct Splits {
  int stages = 1;
  int host_pages = 0;
  std::string name = "the engine";
};

// One for each choice. Those of a request with a seed are sampled, and the rest greedy.
std::future<std::vector<Outcome>> submit_to(Generator& generator, Request request, RequestId* id = nullptr) {
  struct State {
    std::vector<Outcome> outcomes;
    int finished = 0;
    std::promise<std::vector<Outcome>> promise;
  };
  request.sampling.temperature = request.sampling.seed ? 1 : 0;
  auto state = std::make_shared<State>(State{std::vector<Outcome>(request.choices)});
  const RequestId given = generator.submit(std::move(request), [state](const Progress& progress) {
    Outcome& outcome = state->outcomes.at(progress.choice);
    for (const ScoredToken& scored : progress.prompt) outcome.prompt_ranks.push_back(scored.rank);
    if (progress.token) outcome.tokens.push_back(progress.token->token);
    outcome.cached_tokens += progress.cached_tokens;
    outcome.error = progress.error;
    if (progress.finish && ++state->finished == std::ssize(state->outcomes)) {
      state->promise.set_value(state->outcomes);
    }
  });
  if (id != nullptr) *id = given;
  return state->promise.get_future();
}

class EngineRig {
 public:
  // With no spare pages, the cache holds just one sequence of the longest length.
  explicit EngineRig(const std::vector<Mask>& masks, int spare_pages = 200, bool asynchronous = true,
                     bool prefix_caching = true, double step_timeout = 0, int state_pages = 0,
                     const Speculation& speculation = {}, const Splits& splits = {})
      : memory_(plan_for(masks, spare_pages, state_pages, speculation.drafts, splits)),
        model_(memory_, asynchronous && splits.stages == 1),
        engine_(model_, memory_, {kVocab, prefix_caching, true, 0, step_timeout, speculation, false, splits.name}) {}

  Engine& engine() { return engine_; }
  size_t most_in_flight() const { return model_.most_in_flight; }

  std::future<std::vector<Outcome>> submit_all(Request request) { return submit_to(engine_, std::move(request)); }
  Outcome run(Request request) { return submit_all(std::move(request)).get().front(); }

  // Worked out with no pages and no batches.
  Outcome expected(const Request& request, int choice = 0) const {
    Outcome outcome;
    std::vector<int32_t> tokens = request.prompt;
    std::vector<uint64_t> entries;
    for (int position = 0; position < std::ssize(tokens); ++position) {
      entries.push_back(entry_for(position == 0 ? 0 : entries.back(), tokens[position]));
      int32_t next = next_token(memory_.layout.groups, position, [&](size_t, int seen) { return entries[seen]; });
      if (position + 1 < std::ssize(request.prompt)) {
        if (request.prompt_logprobs) outcome.prompt_ranks.push_back(next == tokens[position + 1] ? 1 : 2);
      } else if (std::ssize(outcome.tokens) < request.max_tokens) {
        if (request.sampling.seed) {
          next = PagedModel::drawn(next, mix_bits(*request.sampling.seed + choice) + outcome.tokens.size());
        }
        outcome.tokens.push_back(next);
        if (std::ranges::count(request.stop_tokens, next) == 0) tokens.push_back(next);
      }
    }
    return outcome;
  }

 private:
  static MemoryPlan plan_for(const std::vector<Mask>& masks, int spare_pages, int state_pages, int drafts,
                             const Splits& splits) {
    MemoryPlan memory{.limits = {.tokens = 40, .sequences = 6, .output_rows = 8 + 3 * drafts, .context = 300},
                      .layout = {masks}};
    memory.layout.state_pages = state_pages;
    memory.pages = static_cast<int>(memory.layout.pages_held(300, 40)) + state_pages + spare_pages;
    memory.stages.resize(splits.stages);
    memory.host_pages = splits.host_pages;
    return memory;
  }

  MemoryPlan memory_;
  PagedModel model_;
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

Speculation speculation_for(uint32_t seed) {
  const bool looks_up = seed % 7 < 2;
  return {.method = looks_up ? DraftMethod::suffix : DraftMethod::draft_model,
          .drafts = seed % 11 == 0 ? 18 : 3,
          .adaptive = seed % 4 == 1,
          .shortest_match = 1,
          .longest_match = 6,
          .corpus_tokens = looks_up ? 1000 : 0};
}

TEST(Engine, AnswersDoNotDependOnBatchingCachingForkingPreemptionDraftsOrStages) {
  const std::vector<std::vector<Mask>> models = {{kCausal},
                                                 {kSliding},
                                                 {kCausal, kSliding, kSliding},
                                                 {kSliding, kChunked, kCausal},
                                                 {kCausal, {MaskKind::sliding, 1}}};
  EngineStats totals;
  for (uint32_t seed = 0; seed < 720; ++seed) {
    std::mt19937 random(seed);
    const bool split = seed >= 480;
    const Splits splits{split ? 1 + static_cast<int>(random() % 3) : 1,
                        split ? std::array{0, 3, 40, 500}[random() % 4] : 0};
    const bool drafts = split ? random() % 3 == 0 : seed >= 240;
    EngineRig rig(models[seed % 5], std::array{0, 5, 200}[seed % 3], seed / 15 % 2 == 0, seed / 30 % 4 != 3, 0,
                  seed % 240 < 120 ? 0 : 3, drafts ? speculation_for(seed) : Speculation{}, splits);
    std::vector<std::pair<Request, std::future<std::vector<Outcome>>>> running;
    for (int i = 0; i < 30; ++i) {
      const int length = 1 + static_cast<int>(random() % (i % 10 == 0 ? 299 : 200));
      Request request{.prompt = prompt_of(length, static_cast<int>(random() % 3)),
                      .choices = random() % 4 == 0 ? 1 + static_cast<int>(random() % 9) : 1,
                      .max_tokens = std::min(static_cast<int>(random() % 100), 300 - length),
                      .priority = seed % 2 == 0 ? 0 : static_cast<int>(random() % 3)};
      if (random() % 2 == 0) request.sampling.seed = random();
      if (random() % 4 == 0) request.prompt_logprobs = 0;
      for (int choice = 0; i == 7 && choice < request.choices; ++choice) {
        request.filters.push_back(std::make_shared<ScriptedFilter>([](int call) {
          if (call % 20 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
        }));
      }
      if (i != 7 && random() % 5 == 0) rig.engine().cancel(rig.engine().submit(request, [](const Progress&) {}));
      if (random() % 2 == 0) request.stop_tokens = {7};
      running.emplace_back(request, rig.submit_all(request));
      if (random() % 10 == 0) running[running.size() / 2].second.wait();  // so that some arrive while others run
    }
    for (auto& [request, future] : running) {
      for (int choice = 0; const Outcome& outcome : future.get()) {
        const Outcome expected = rig.expected(request, choice++);
        ASSERT_EQ(outcome.error, "") << "seed " << seed;
        ASSERT_EQ(outcome.tokens, expected.tokens) << "seed " << seed;
        ASSERT_EQ(outcome.prompt_ranks, expected.prompt_ranks) << "seed " << seed;
      }
    }
    const EngineStats stats = rig.engine().stats();
    EXPECT_EQ(stats.cache_usage, 0);
    totals.add_totals(stats);
  }
  EXPECT_GT(totals.preemptions, 0);
  EXPECT_GT(totals.prefix_hit_tokens, 0);
  EXPECT_GT(totals.host_hit_tokens, 0);
  EXPECT_GT(totals.drafts.accepted.at(5), 0);
}

// The model drafts four tokens in five rightly.
TEST(Engine, AcceptedDraftsSaveSteps) {
  for (const bool filtered : {false, true}) {
    EngineRig rig({kCausal}, 200, true, true, 0, 0,
                  {.method = DraftMethod::draft_model, .drafts = 4, .adaptive = false});
    Request request{.prompt = prompt_of(20), .max_tokens = 200};
    if (filtered) request.filters = {std::make_shared<ScriptedFilter>([](int) {})};
    EXPECT_EQ(rig.run(request).tokens, rig.expected(request).tokens);
    const EngineStats stats = rig.engine().stats();
    EXPECT_GT(stats.drafts.accepted.back(), 0);
    if (!filtered) {
      EXPECT_EQ(std::reduce(stats.steps_by_size.begin(), stats.steps_by_size.end()) +
                    std::reduce(stats.drafts.accepted.begin(), stats.drafts.accepted.end()),
                200);
    }
  }
}

TEST(Engine, AWindowNeedsOnlyItsOwnPagesForTheLongestSequence) {
  EngineRig rig({kSliding, kChunked}, 0);
  const Request request{.prompt = prompt_of(250), .max_tokens = 50};
  EXPECT_LE(CacheLayout{{kSliding}}.pages_held(300, 40), 5);
  EXPECT_EQ(rig.run(request).tokens, rig.expected(request).tokens);
  EXPECT_EQ(rig.engine().stats().preemptions, 0);
}

TEST(Engine, ReusesWholePagesOfAPrefixWithTheSameSalt) {
  EngineRig rig({kCausal, kSliding});
  EXPECT_EQ(rig.run({.prompt = prompt_of(100)}).cached_tokens, 0);
  EXPECT_EQ(rig.run({.prompt = prompt_of(70)}).cached_tokens, 64);
  EXPECT_EQ(rig.run({.prompt = prompt_of(64)}).cached_tokens, 48);  // the last token's logits are needed
  EXPECT_EQ(rig.run({.prompt = prompt_of(100), .cache_salt = "tenant"}).cached_tokens, 0);
}

// There are more choices than a step has sequences, and the first may end before the last starts.
TEST(Engine, ChoicesShareOnePrefill) {
  for (const bool prefix_caching : {true, false}) {
    for (const int length : {1, 9, 32, 33, 150}) {
      EngineRig rig({kCausal, kSliding}, 200, true, prefix_caching);
      const Request request{.prompt = prompt_of(length), .choices = 10, .max_tokens = 20, .sampling = {.seed = 5}};
      const std::vector<Outcome> outcomes = rig.submit_all(request).get();
      for (int choice = 0; choice < 10; ++choice) {
        EXPECT_EQ(outcomes[choice].tokens, rig.expected(request, choice).tokens);
      }
      // A row for each token that comes out, and the rest of the prompt once.
      EXPECT_EQ(rig.engine().stats().step_tokens, 10 * 20 + length - 1);
    }
  }
}

TEST(Engine, TheOtherChoicesOutliveTheOneThatComputesThePrompt) {
  EngineRig rig({kCausal, kSliding});
  const Request request{.prompt = prompt_of(200), .choices = 2, .sampling = {.seed = 1}, .prompt_logprobs = 0};
  std::promise<Progress> first;
  // Listeners run between steps, which times the cancellation to the middle of the prompt.
  rig.engine().submit({.prompt = {1}, .max_tokens = 5, .sampling = {.seed = 1}},
                      [&, heard = 0, id = RequestId{}](const Progress&) mutable {
                        if (++heard == 4) rig.engine().cancel_choice(id, 0);
                        if (heard != 1) return;
                        id = rig.engine().submit(request, [&first, done = false](Progress progress) mutable {
                          if (!std::exchange(done, true)) first.set_value(std::move(progress));
                        });
                      });
  const Progress progress = first.get_future().get();
  EXPECT_EQ(progress.choice, 1);
  EXPECT_EQ(progress.prompt.size(), 199);
  EXPECT_EQ(progress.token->token, rig.expected(request, 1).tokens.front());
}

TEST(Engine, NonFiniteLogitsEndOnlyTheirOwnRequest) {
  EngineRig rig({kCausal});
  const Request sound{.prompt = prompt_of(20)};
  auto other = rig.submit_all(sound);
  const Outcome poisoned = rig.run({.prompt = {1, 2, kPoison}});
  EXPECT_NE(poisoned.error.find("non-finite logits at position 2"), std::string::npos) << poisoned.error;
  EXPECT_TRUE(poisoned.tokens.empty());
  EXPECT_EQ(other.get().front().tokens, rig.expected(sound).tokens);
}

TEST(Engine, ADeviceFailureEndsEveryRequestWithItsCause) {
  EngineRig rig({kCausal});
  EXPECT_NE(rig.run({.prompt = {kFatal}}).error.find("fell off the bus"), std::string::npos);
  EXPECT_FALSE(rig.engine().healthy());
  EXPECT_NE(rig.run({.prompt = {1}}).error.find("fell off the bus"), std::string::npos);
}

TEST(Engine, AMaskThatIsLateHoldsUpOnlyItsOwnSequence) {
  for (const bool asynchronous : {true, false}) {
    EngineRig rig({kCausal, kSliding}, 200, asynchronous);
    std::promise<void> stalled;
    std::promise<void> released;
    const auto filter = std::make_shared<ScriptedFilter>([&](int call) {
      if (call != 3) return;
      stalled.set_value();
      released.get_future().wait();
    });
    const Request costly{.prompt = prompt_of(45), .sampling = {.seed = 1}, .filters = {filter}};
    auto outcome = rig.submit_all(costly);
    stalled.get_future().wait();
    const Request other{
        .prompt = prompt_of(20, 1), .max_tokens = 100, .filters = {std::make_shared<ScriptedFilter>([](int) {})}};
    EXPECT_EQ(rig.run(other).tokens, rig.expected(other).tokens);
    released.set_value();
    std::vector<int32_t> tokens = outcome.get().front().tokens;
    EXPECT_EQ(tokens, rig.expected(costly).tokens);
    tokens.pop_back();
    EXPECT_EQ(filter->accepted, tokens);
  }
}

TEST(Engine, RunningOutOfMemoryFailsOneRequest) {
  EngineRig rig({kCausal});
  const Request sound{.prompt = prompt_of(20), .max_tokens = 200};
  auto other = rig.submit_all(sound);
  const auto hungry = std::make_shared<ScriptedFilter>([](int call) {
    if (call == 2) throw std::bad_alloc();
  });
  EXPECT_EQ(rig.run({.prompt = {1}, .filters = {hungry}}).error, "the server is out of memory");
  std::promise<std::string> error;
  rig.engine().submit({.prompt = {2}}, [&](const Progress& progress) {
    if (!progress.finish) throw std::bad_alloc();
    error.set_value(progress.error);
  });
  EXPECT_EQ(error.get_future().get(), "the server is out of memory");
  EXPECT_EQ(other.get().front().tokens, rig.expected(sound).tokens);
  EXPECT_TRUE(rig.engine().healthy());
}

TEST(EngineDeathTest, AStuckStepMakesItUnhealthyAndThenEndsTheProcess) {
  const auto get_stuck = [] {
    EngineRig rig({kCausal}, 200, true, true, 0.05);
    std::this_thread::sleep_for(std::chrono::milliseconds(200));  // being idle is no fault
    if (rig.engine().healthy()) rig.submit_all({.prompt = {kStuck}});
    while (rig.engine().healthy()) std::this_thread::yield();
  };
  EXPECT_EXIT(get_stuck(), ::testing::ExitedWithCode(1), "a step has taken more than 0.05 s.*--step-timeout");
}

TEST(Engine, EveryStageHasAStepOfALongPromptOrOfSequencesThatDecode) {
  for (const Request& request : {Request{.prompt = prompt_of(200), .max_tokens = 1},
                                 Request{.prompt = prompt_of(1), .choices = 6, .max_tokens = 50}}) {
    EngineRig rig({kCausal}, 200, false, true, 0, 0, {}, {.stages = 3});
    EXPECT_EQ(rig.run(request).tokens, rig.expected(request).tokens);
    EXPECT_EQ(rig.most_in_flight(), 3);
  }
}

TEST(Engine, APrefixThatTheDeviceHasLostComesFromHostMemory) {
  for (const int state_pages : {0, 3}) {
    for (const int host_pages : {0, 300}) {
      EngineRig rig({kCausal, kSliding}, 0, true, true, 0, state_pages, {}, {.host_pages = host_pages});
      const Request request{.prompt = prompt_of(200)};
      rig.run(request);
      rig.run({.prompt = prompt_of(280, 1)});
      const Outcome again = rig.run(request);
      EXPECT_EQ(again.tokens, rig.expected(request).tokens);
      EXPECT_EQ(again.cached_tokens, host_pages == 0 ? 0 : state_pages == 0 ? 192 : 160);
      EXPECT_EQ(rig.engine().stats().host_hit_tokens, again.cached_tokens);
    }
  }
}

class TwoReplicas : public ::testing::Test {
 protected:
  // Gives the replica that took it.
  size_t run(const Request& request) {
    RequestId id = 0;
    last = submit_to(replicas, request, &id).get().front();
    return replicas.replica_of(id);
  }

  EngineRig first{{kCausal}, 200, true, true, 0, 0, {}, {.name = "replica 0"}};
  EngineRig second{{kCausal}, 200, true, true, 0, 0, {}, {.name = "replica 1"}};
  Replicas replicas{{{&first.engine(), 3200}, {&second.engine(), 3200}}};
  Outcome last;
};

TEST_F(TwoReplicas, NewPromptsTakeTurnsAndKnownOnesGoBack) {
  for (const int salt : {0, 1, 2, 3}) EXPECT_EQ(run({.prompt = prompt_of(130, salt)}), salt % 2);
  for (const int salt : {1, 3, 3, 0, 2}) {
    EXPECT_EQ(run({.prompt = prompt_of(260, salt)}), salt % 2);
    EXPECT_GE(last.cached_tokens, 128);
  }
  EXPECT_EQ(run({.prompt = prompt_of(260, 2), .cache_salt = "tenant"}), 1);
}

TEST_F(TwoReplicas, AnOverloadedReplicaLosesItsPrefix) {
  std::promise<void> released;
  const auto stalls = [wait = released.get_future().share()](int /*call*/) { wait.wait(); };
  std::vector<size_t> chosen;
  std::vector<std::future<std::vector<Outcome>>> outcomes;
  for (RequestId id = 0; outcomes.size() < 7; chosen.push_back(replicas.replica_of(id))) {
    outcomes.push_back(
        submit_to(replicas, {.prompt = prompt_of(200), .filters = {std::make_shared<ScriptedFilter>(stalls)}}, &id));
  }
  released.set_value();
  EXPECT_EQ(chosen, (std::vector<size_t>{0, 0, 0, 0, 0, 1, 1}));
  for (auto& outcome : outcomes) EXPECT_EQ(outcome.get().front().error, "");
}

TEST_F(TwoReplicas, OneThatFailsIsNamedAndTheOtherGoesOn) {
  const Request request{.prompt = prompt_of(200)};
  EXPECT_EQ(run({.prompt = {1}}), 0);
  EXPECT_EQ(run(request), 1);
  EXPECT_EQ(run({.prompt = {1}}), 0);
  run({.prompt = {kFatal}});
  EXPECT_EQ(last.error, "replica 1 failed: the device fell off the bus");
  EXPECT_TRUE(replicas.healthy());
  EXPECT_EQ(run(request), 0);
  EXPECT_EQ(last.tokens, first.expected(request).tokens);
  run({.prompt = {kFatal}});
  EXPECT_FALSE(replicas.healthy());
}

TEST(Engine, RefusesRequestsThatCannotRun) {
  EngineRig rig({kCausal});
  EXPECT_TRUE(fails_with([&] { rig.submit_all({}); }, {"empty"}));
  EXPECT_TRUE(fails_with([&] { rig.submit_all({.prompt = {kVocab}}); }, {"token 51", "vocabulary"}));
  EXPECT_TRUE(fails_with([&] { rig.submit_all({.prompt = prompt_of(290), .max_tokens = 11}); }, {"300", "290"}));
}

}  // namespace
}  // namespace nibble::testing
