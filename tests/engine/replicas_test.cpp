#include "engine/replicas.h"

#include <gtest/gtest.h>

#include <future>

#include "engine/engine.h"
#include "engine/ranks/loaded_model.h"
#include "support/files.h"

// Replicas of a real model. engine_test.cpp has their routing, on a fake one.
namespace nibble::testing {
namespace {

constexpr int kStepTokens = 32;

struct Answer {
  std::vector<int32_t> tokens;
  std::string error;
  size_t replica = 0;
};

Answer ask(Replicas& replicas, int prompt_tokens) {
  Answer answer;
  const auto finished = std::make_shared<std::promise<void>>();
  Request request{.prompt = std::vector<int32_t>(prompt_tokens, 7), .max_tokens = 4, .sampling = {.temperature = 0}};
  const RequestId id = replicas.submit(std::move(request), [&answer, finished](const Progress& progress) {
    if (progress.token) answer.tokens.push_back(progress.token->token);
    answer.error = progress.error;
    if (progress.finish) finished->set_value();
  });
  finished->get_future().wait();
  answer.replica = replicas.replica_of(id);
  return answer;
}

// Its engine may be told of larger steps than its ranks have room for, and the first such step is their death.
class RealReplica {
 public:
  RealReplica(const LoadPlan& plan, int index, int step_tokens)
      : model_(plan, {.precision = Precision::float32, .threads = 1, .replicas = 2, .replica = index},
               {.context = 128, .sequences = 2, .step_tokens = kStepTokens}),
        memory_(with_steps_of(model_.leader().memory(), step_tokens)),
        engine_(model_, memory_, {.vocab = plan.spec->vocab, .name = "replica " + std::to_string(index)}) {}

  Replica member() { return {&engine_}; }

 private:
  static MemoryPlan with_steps_of(MemoryPlan memory, int tokens) {
    memory.limits.tokens = tokens;
    return memory;
  }

  LoadedModel model_;
  MemoryPlan memory_;
  Engine engine_;
};

void check_death(const PlanOptions& options, const std::string& error) {
  const LoadPlan plan = plan_load(tiny_model(), options);
  RealReplica sound(plan, 0, kStepTokens);
  RealReplica doomed(plan, 1, 2 * kStepTokens);
  Replicas replicas({sound.member(), doomed.member()});
  const Answer wanted = ask(replicas, 2 * kStepTokens);
  ASSERT_EQ(wanted.tokens.size(), 4);

  const Answer lost = ask(replicas, 2 * kStepTokens);
  EXPECT_EQ(lost.replica, 1);
  EXPECT_TRUE(lost.error.starts_with(error)) << lost.error;
  EXPECT_TRUE(replicas.healthy());
  for (int turn = 0; turn < 2; ++turn) EXPECT_EQ(ask(replicas, 2 * kStepTokens).tokens, wanted.tokens);
}

TEST(RealReplicas, OneThatDiesIsNamedAndTheOtherGoesOn) { check_death({}, "replica 1 failed: A step has 64 tokens"); }

TEST(RealReplicas, SoIsTheRankThatEndedIt) { check_death({.ranks = 2}, "replica 1 failed: rank "); }

TEST(RealReplicas, SoIsTheStageThatEndedIt) {
  check_death({.stages = 2}, "replica 1 failed: stage 0: A step has 64 tokens");
}

}  // namespace
}  // namespace nibble::testing
