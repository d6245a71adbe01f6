#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "backend/devices.h"
#include "base/numbers.h"
#include "plan/adapters/adapter.h"

// What the scheduler and the pool promise, counted in steps and bytes.
namespace nibble::testing {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

// So many layers with a window, and so many without.
std::vector<KvCache> caches_of(int windows, KvCache window, int fulls, KvCache full) {
  std::vector<KvCache> caches(windows, window);
  caches.insert(caches.end(), fulls, full);
  return caches;
}

const std::vector<KvCache> kLlama(32, {8, 128});
const std::vector<KvCache> kGemma4 = caches_of(50, {16, 256, {MaskKind::sliding, 1024}}, 10, {4, 512});

const DeviceCosts& gpu_costs() {
  static const auto kCosts = device_costs(DeviceKind::cuda, Precision::fast);
  return *kCosts;
}

// Stands in for the engine, and gives every sequence token 0.
class Rig {
 public:
  Rig(std::vector<KvCache> caches, int64_t bytes, int sequences = 256, bool whole_prompts = false)
      : caches_(std::move(caches)), scheduler_(plan(bytes, sequences, whole_prompts), true) {}

  std::shared_ptr<Sequence> add(int prompt, int max_tokens, int64_t priority = 0, int salt = -1,
                                std::shared_ptr<const Adapter> adapter = nullptr) {
    auto sequence = std::make_shared<Sequence>(Sequence{std::make_shared<RequestState>()});
    sequence->shared->request = {.max_tokens = max_tokens, .priority = priority, .adapter = std::move(adapter)};
    sequence->shared->prompt_length = prompt;
    sequence->tokens.assign(prompt, salt < 0 ? ++last_salt_ : salt);
    scheduler_.add(sequence);
    return sequence;
  }

  void add_choice(const Sequence& first) {
    auto sequence = std::make_shared<Sequence>(Sequence{first.shared});
    sequence->tokens = first.tokens;
    scheduler_.add(sequence);
  }

  Step step(const StepPacer* pacer = nullptr) {
    const Batch batch = scheduler_.schedule(pacer);
    for (const Chunk& chunk : batch.chunks) {
      Sequence& sequence = *chunk.sequence;
      if (!chunk.yields_token) continue;
      --sequence.uncommitted;
      sequence.tokens.push_back(0);
      if (sequence.generated() == sequence.request().max_tokens) scheduler_.retire(sequence);
    }
    return batch.step;
  }

  int steps_to_first_token(const Sequence& sequence, int most = 10'000) {
    int steps = 0;
    for (; sequence.generated() == 0 && steps < most; ++steps) step();
    return steps;
  }

  EngineStats stats() const { return scheduler_.stats(); }

  // Of the keys and values that running sequences can see.
  int64_t live_bytes() const {
    int64_t bytes = 0;
    for (const std::shared_ptr<Sequence>& sequence : scheduler_.sequences()) {
      for (const KvCache& cache : caches_) {
        const int visible = sequence->computed - cache.mask.first_visible(sequence->computed);
        bytes += gpu_costs().page_bytes(cache) / kPageTokens * visible;
      }
    }
    return bytes;
  }

 private:
  MemoryPlan plan(int64_t bytes, int sequences, bool whole_prompts) {
    MemoryPlan memory{.limits = {8192, sequences, std::max(sequences, 64), whole_prompts ? 8000 : 131072},
                      .whole_prompts = whole_prompts,
                      .layout = lay_out_caches(caches_, gpu_costs()),
                      .adapter_slots = 2};
    memory.pages = static_cast<int>(bytes / memory.layout.place(caches_, gpu_costs(), 1).bytes());
    return memory;
  }

  std::vector<KvCache> caches_;
  Scheduler scheduler_;
  int32_t last_salt_ = 1000;
};

TEST(Scheduler, WholePromptsAreNeverCutAndAShortOneGoesAtOnce) {
  std::mt19937 random(1);
  Rig rig({{12, 32, {MaskKind::bidirectional}}}, kGiB, 16, true);
  std::vector<std::shared_ptr<Sequence>> all;
  for (int i = 0; i < 200; ++i) {
    all.push_back(rig.add(i < 20 ? 4096 : 1000 + static_cast<int>(random() % 7000), 1, 0, 7));
  }
  const auto query = rig.add(10, 1, 0, 7);
  EXPECT_EQ(rig.steps_to_first_token(*query), 1);
  for (const auto& next : all) {
    EXPECT_LE(rig.steps_to_first_token(*next), 1);
    for (const auto& other : all) ASSERT_TRUE(other->computed == 0 || other->computed == other->prompt_length());
  }
  EXPECT_EQ(rig.stats().prefix_hit_tokens, 0);
}

std::shared_ptr<const Adapter> tiny_adapter(const std::string& name) {
  const std::string header = R"({"w.lora_A.weight": {"dtype": "F16", "shape": [1, 1], "data_offsets": [0, 2]},
                                 "w.lora_B.weight": {"dtype": "F16", "shape": [1, 1], "data_offsets": [2, 4]}})";
  std::vector<std::byte> weights(8 + header.size() + 4);
  weights[0] = static_cast<std::byte>(header.size());
  std::ranges::copy(std::as_bytes(std::span(header)), &weights[8]);
  Findings findings;
  const auto adapter =
      std::make_shared<const Adapter>(name, AdapterFiles::of(R"({"r": 1})", weights),
                                      ModelSpec{.matrices = {{.places = {{"w", {1, 1}}}}}}, "", findings);
  findings.throw_problems();
  return adapter;
}

TEST(Scheduler, AnAdapterWithoutASlotHoldsNobodyUpAndGetsItsTurn) {
  Rig rig(kLlama, 8 * kGiB);
  const std::array adapters = {tiny_adapter("a"), tiny_adapter("b"), tiny_adapter("c")};
  const auto add = [&](int adapter) { return rig.add(5, 10, 0, -1, adapters[adapter]); };
  add(0);
  add(1);
  const auto third = add(2);
  const auto base = rig.add(5, 100);
  EXPECT_EQ(rig.steps_to_first_token(*base), 1);
  EXPECT_EQ(rig.stats().waiting_adapters, std::vector<std::string>{"c"});
  // New requests for the other two never stop coming.
  for (int step = 0; step < 10; ++step) {
    EXPECT_EQ(third->generated(), 0);
    add(0);
    add(1);
    rig.step();
    EXPECT_LE(rig.stats().running_adapters.size(), 2);
  }
  EXPECT_EQ(third->generated(), 1);
}

std::shared_ptr<Sequence> prompt_with_images(std::mt19937& random, int most_tokens) {
  auto sequence = std::make_shared<Sequence>(Sequence{std::make_shared<RequestState>()});
  Request& request = sequence->shared->request = {.max_tokens = 20};
  int length = 0;
  for (int count = 0; count < 3; ++count) {
    const Image image{{static_cast<uint8_t>(random() % 2)}, 1, random() % 2 == 0 ? most_tokens : 37};
    length = request.images.emplace_back(length + 1 + random() % 2 * 20, std::make_shared<Image>(image)).end();
  }
  sequence->tokens.assign(sequence->shared->prompt_length = length + 2, 5);
  return sequence;
}

TEST(Scheduler, AnImageThatMustStayWholeIsNeverCutAndNeverWaitsForEver) {
  constexpr int kImageTokens = 100;
  std::mt19937 random(1);
  int64_t preemptions = 0;
  for (int trial = 0; trial < 60; ++trial) {
    const int rows = 4 << trial % 6;
    MemoryPlan memory{.limits = {rows + kImageTokens, 4, 4, 400},
                      .layout = lay_out_caches(caches_of(3, {1, 64, {MaskKind::sliding, 24}}, 1, {1, 64}), gpu_costs()),
                      .tower = {.max_tokens = kImageTokens, .sees_whole_images = true}};
    memory.pages = static_cast<int>(memory.layout.pages_held(400, memory.limits.tokens) + random() % 40);
    Scheduler scheduler(memory, trial % 2 == 0);
    for (int count = 0; count < 8; ++count) scheduler.add(prompt_with_images(random, kImageTokens));
    for (int step = 0; !scheduler.sequences().empty(); ++step) {
      ASSERT_LT(step, 5000) << "trial " << trial;
      const Batch batch = scheduler.schedule();
      ASSERT_LE(std::ssize(batch.step.tokens), memory.limits.tokens);
      for (const Chunk& chunk : batch.chunks) {
        Sequence& sequence = *chunk.sequence;
        for (const PromptImage& image : sequence.request().images) {
          ASSERT_TRUE(chunk.end_position <= image.position || chunk.end_position >= image.end());
        }
        if (!chunk.yields_token) continue;
        --sequence.uncommitted;
        sequence.tokens.push_back(0);
        if (sequence.generated() == sequence.request().max_tokens) scheduler.retire(sequence);
      }
    }
    preemptions += scheduler.stats().preemptions;
  }
  EXPECT_GT(preemptions, 0);
}

TEST(Scheduler, APromptIsCountedStepByStep) {
  Rig rig(kLlama, 8 * kGiB);
  const auto sequence = rig.add(20000, 5);
  rig.step();
  ASSERT_GT(sequence->computed, 0);
  ASSERT_LT(sequence->computed, 20000);
  EXPECT_EQ(rig.stats().prefill_tokens, sequence->computed);
  EXPECT_EQ(rig.stats().prefill_length, 20000);
  EXPECT_EQ(rig.stats().prefill_left, 20000 - sequence->computed);
  rig.steps_to_first_token(*sequence);
  rig.step();
  EXPECT_EQ(rig.stats().prefill_tokens, 20000);
  EXPECT_EQ(rig.stats().prefill_left, 0);
}

TEST(CacheLayout, LayersNeverOverlapAndPagesAreNearlyFull) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    const auto some = [&](int most) { return 1 + static_cast<int>(random() % most); };
    std::vector<KvCache> caches =
        caches_of(some(60), {2 << some(3), 128, {MaskKind::sliding, 512}}, some(15), {4, 64 << some(2)});
    std::ranges::shuffle(caches, random);
    const CacheLayout layout = lay_out_caches(caches, gpu_costs());
    // Another rank may have other numbers of heads.
    if (trial % 3 == 0) caches[0].kv_heads += 1;
    const PoolShape pool = layout.place(caches, gpu_costs(), 1);
    std::vector<std::vector<bool>> used(layout.groups.size(), std::vector<bool>(pool.bytes() / 512));
    int64_t bytes = 0;
    for (const KvCache& cache : caches) {
      const int64_t head_bytes = gpu_costs().page_bytes(cache) / cache.kv_heads;
      ASSERT_LE(cache.offset + cache.part_heads() * head_bytes, pool.slot_bytes);
      for (int head = 0; head < cache.kv_heads; ++head) {
        const int group = cache.group + head / cache.part_heads();
        ASSERT_EQ(layout.groups.at(group), cache.mask);
        for (int64_t at = 0; at < head_bytes; at += 512, bytes += 512) {
          auto taken = used[group].at((pool.offset_of(cache) + head % cache.part_heads() * head_bytes + at) / 512);
          ASSERT_FALSE(taken);
          taken = true;
        }
      }
    }
    if (trial % 3 != 0) {
      EXPECT_GE(bytes, 0.9 * pool.bytes() * layout.groups.size()) << "trial " << trial;
    }
  }
}

TEST(Scheduler, AnyMixOfLengthsFillsThePool) {
  const std::vector<std::vector<KvCache>> models = {kGemma4, kLlama,
                                                    caches_of(52, {16, 128, {MaskKind::sliding, 1024}}, 10, {16, 128}),
                                                    caches_of(25, {8, 256, {MaskKind::sliding, 1024}}, 5, {2, 512}),
                                                    caches_of(30, {8, 128, {MaskKind::sliding, 512}}, 10, {8, 128})};
  for (size_t model = 0; model < models.size(); ++model) {
    for (const auto& [shortest, longest] : {std::pair{500, 1000}, {2000, 4000}, {20000, 20000}, {500, 25000}}) {
      std::mt19937 random(longest);
      Rig rig(models[model], 50 * kGiB, 1024);
      for (int i = 0; i < std::min(1100, 4'000'000 / longest); ++i) {
        rig.add(std::uniform_int_distribution(shortest, longest)(random), 5000);
      }
      for (int step = 0; step < 300; ++step) rig.step();
      EXPECT_GT(rig.stats().waiting, 0);
      EXPECT_GE(rig.live_bytes(), 45 * kGiB) << "model " << model << ", lengths up to " << longest;
    }
  }
}

TEST(Scheduler, FourteenLongSequencesOfGemma4ShareFiftyGiB) {
  Rig rig(kGemma4, 50 * kGiB);
  std::shared_ptr<Sequence> last;
  for (int i = 0; i < 14; ++i) last = rig.add(30'000, 200);
  EXPECT_LE(rig.steps_to_first_token(*last), 14 * 30'000 / 8192 + 2);
  EXPECT_EQ(rig.stats().running, 14);
  EXPECT_EQ(rig.stats().preemptions, 0);
}

TEST(Scheduler, AShortRequestDoesNotWaitForALongPrompt) {
  for (const auto& model : {kLlama, kGemma4}) {
    Rig rig(model, 50 * kGiB);
    const auto long_one = rig.add(100'000, 10);
    rig.add(90'000, 10);
    rig.step();
    EXPECT_EQ(long_one->computed, 4096);
    EXPECT_EQ(rig.steps_to_first_token(*rig.add(300, 10)), 1);
    EXPECT_EQ(rig.steps_to_first_token(*rig.add(6000, 10)), 2);
    // However many short ones come, it gets half of every step.
    while (long_one->generated() == 0) {
      const int before = long_one->computed;
      for (int i = 0; i < 10; ++i) rig.add(1000, 1);
      rig.step();
      ASSERT_GE(long_one->computed, std::min(before + 4000, 100'000));
    }
  }
}

TEST(Scheduler, PromptsOfOneLengthRunInTurnWithWholeSteps) {
  Rig rig(kLlama, 50 * kGiB);
  const auto first = rig.add(32'768, 1);
  const auto second = rig.add(32'768, 1);
  EXPECT_EQ(rig.steps_to_first_token(*first), 4);
  EXPECT_EQ(rig.steps_to_first_token(*second), 4);
}

TEST(Scheduler, ACachedHistoryCountsAsShort) {
  Rig rig(kLlama, 50 * kGiB);
  rig.steps_to_first_token(*rig.add(120'000, 1, 0, 7));
  rig.add(100'000, 1);
  EXPECT_EQ(rig.steps_to_first_token(*rig.add(120'100, 1, 0, 7)), 1);
}

TEST(Scheduler, ShortRequestsPassOneThatWaitsForPagesButCannotStarveIt) {
  Rig rig(kLlama, 16 * kGiB);  // 131,072 tokens
  const auto holder = rig.add(100'000, 50);
  const auto waiting = rig.add(125'000, 1);
  rig.steps_to_first_token(*holder);
  EXPECT_EQ(rig.steps_to_first_token(*rig.add(300, 20)), 1);
  int steps = 0;
  for (; !waiting->running && steps < 1000; ++steps) {
    rig.add(1000, 20);
    rig.step();
  }
  EXPECT_LT(steps, 50);
}

TEST(Scheduler, OneThatDoesNotFitHoldsUpNoOther) {
  for (const bool behind_a_prefill : {true, false}) {
    Rig rig(kLlama, 16 * kGiB);
    rig.steps_to_first_token(*rig.add(50'000, 1, 0, 7));
    const auto holder = rig.add(100'000, 50);
    if (!behind_a_prefill) rig.steps_to_first_token(*holder);
    rig.step();
    const auto long_turn = rig.add(50'040, 1, 0, 7);  // some or all of its history is cached
    EXPECT_EQ(rig.steps_to_first_token(*rig.add(200, 20)), 1);
    EXPECT_FALSE(long_turn->running);
  }
}

TEST(Scheduler, TheLowestPriorityValueGoesFirst) {
  Rig rig(kLlama, kGiB, 1);
  const auto late = rig.add(10, 5, 3);
  const auto early = rig.add(500, 5, -2);
  const auto middle = rig.add(10, 5, 0);
  EXPECT_EQ(rig.steps_to_first_token(*early), 1);
  EXPECT_EQ(rig.steps_to_first_token(*middle), 5);
  EXPECT_EQ(rig.steps_to_first_token(*late), 5);
  EXPECT_EQ(rig.stats().preemptions, 0);
}

TEST(Scheduler, AnUrgentRequestGetsIntoAFullBatchThatSharesItsPages) {
  for (const int prompt : {100, 8000}) {
    Rig rig(kLlama, kGiB, 64);  // 8,192 tokens
    rig.steps_to_first_token(*rig.add(5000, 50, 9, 7));
    for (int i = 1; i < 64; ++i) rig.add(5000, 50, 9, 7);
    rig.step();
    ASSERT_EQ(rig.stats().running, 64);
    EXPECT_LE(rig.steps_to_first_token(*rig.add(prompt, 50, 1)), 1);
  }
}

TEST(Scheduler, AnUrgentRequestTakesTheSlotOrThePagesOfALessUrgentOne) {
  for (const auto& [sequences, prompt] : {std::pair{2, 100}, {256, 4000}}) {
    Rig rig(kLlama, kGiB, sequences);  // 8,192 tokens
    const auto least = rig.add(prompt, 50, 9);
    const auto less = rig.add(prompt, 50, 5);
    rig.steps_to_first_token(*least);
    EXPECT_EQ(rig.steps_to_first_token(*rig.add(prompt, 50, 1)), 1);
    EXPECT_TRUE(less->running && !least->running);
    EXPECT_EQ(rig.steps_to_first_token(*rig.add(prompt, 50, 5), 10), 10);
    EXPECT_EQ(rig.stats().preemptions, 1);
  }
}

// An imagined device's seconds for any step, for each row, and for each key that a row attends to.
struct Speeds {
  double step;
  double row;
  double key;

  double time(const Step& done) const {
    double seconds = step;
    for (const StepSequence& one : done.sequences) {
      seconds += one.rows * (row + key * (one.first_position + one.rows / 2.0));
    }
    return seconds;
  }
};

TEST(Scheduler, PacesAPromptBesideStreamsAndOnlyThere) {
  for (const Speeds speeds :
       {Speeds{0.003, 22e-6, 1e-9}, {0.009, 1e-4, 2e-9}, {0.005, 13e-6, 4e-9}, {0.05, 2e-3, 1e-7}}) {
    Rig rig(kLlama, 20 * kGiB);
    StepPacer pacer;
    const auto timed_step = [&] {
      const Step step = rig.step(&pacer);
      pacer.record(step, speeds.time(step));
      return speeds.time(step);
    };
    const auto lone = rig.add(9000, 1);
    timed_step();
    EXPECT_EQ(lone->computed, 8192);
    timed_step();

    for (int stream = 0; stream < 8; ++stream) rig.add(16, 100'000);
    timed_step();
    const double decoding = timed_step();
    const auto prompt = rig.add(32768, 1);
    double longest = 0;
    double total = 0;
    while (prompt->generated() == 0) {
      const double seconds = timed_step();
      longest = std::max(longest, seconds);
      total += seconds;
    }
    EXPECT_LT(longest, 1.5 * std::max(12 * decoding, 0.04)) << speeds.step;
    EXPECT_LT(total, 1.15 * speeds.time({.sequences = {{.rows = 32768}}})) << speeds.step;
  }
}

TEST(Scheduler, GivesAQueueOfPromptsLongerStepsUpToALimit) {
  const Speeds speeds{0.009, 1e-4, 2e-9};
  const auto step_beside = [&](int prompts, int choices = 1) {
    Rig rig(kLlama, 20 * kGiB);
    StepPacer pacer;
    double seconds = 0;
    for (int turn = 0; turn < 6; ++turn) {
      for (int stream = 0; turn == 0 && stream < 8; ++stream) rig.add(64, 100'000);
      for (int prompt = 0; turn == 2 && prompt < prompts; ++prompt) {
        const auto first = rig.add(8000, 1);
        for (int choice = 1; choice < choices; ++choice) rig.add_choice(*first);
      }
      const Step step = rig.step(&pacer);
      pacer.record(step, seconds = speeds.time(step));
    }
    return seconds;
  };
  const double one = step_beside(1);
  EXPECT_NEAR(step_beside(2) / one, 2, 0.4);
  EXPECT_NEAR(step_beside(12) / one, 4, 0.8);
  EXPECT_EQ(step_beside(1, 4), one);
}

TEST(Scheduler, DoesNotPaceBeforeItHasTimedDecoding) {
  Rig rig(kLlama, 20 * kGiB);
  StepPacer pacer;
  for (int request = 0; request < 4; ++request) rig.add(8000, 100);
  for (int step = 0; step < 3; ++step) {
    const Step done = rig.step(&pacer);
    EXPECT_GT(done.tokens.size(), 8000);
    pacer.record(done, 50);
  }
}

TEST(Scheduler, KeepsPromptsGoingWhenDecodingAloneIsTooSlow) {
  Rig rig(kLlama, 20 * kGiB);
  StepPacer pacer;
  for (int stream = 0; stream < 200; ++stream) rig.add(16, 100'000);
  pacer.record(rig.step(&pacer), 1000);
  pacer.record(rig.step(&pacer), 0.001);
  const auto prompt = rig.add(3000, 1);
  for (int step = 0; step < 2; ++step) pacer.record(rig.step(&pacer), 1000);
  EXPECT_EQ(prompt->generated(), 1);
}

}  // namespace
}  // namespace nibble::testing
