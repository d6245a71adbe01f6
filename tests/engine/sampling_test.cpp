#include <gtest/gtest.h>

#include "backend/formulas.h"
#include "engine/sampling/sampling_builder.h"
#include "support/errors.h"

namespace nibble::testing {
namespace {

TEST(Penalties, CountWhatVllmCounts) {
  const std::vector<int32_t> tokens = {0, 1, 1, 3};  // a prompt of one token, and three of output
  const auto edited = [&](const SamplingParams& params) {
    Penalties penalties;
    for (size_t length = 1; length < tokens.size(); ++length) {
      penalties.update(params, std::span(tokens).first(length), 1);
    }
    std::vector<float> logits = {4, 3, 2, -1};
    for (const LogitEdit& edit : penalties.update(params, tokens, 1)) {
      logits[edit.token] = edited_logit(edit, logits[edit.token]);
    }
    return logits;
  };
  EXPECT_EQ(edited({.presence_penalty = 2}), std::vector<float>({4, 1, 2, -3}));
  EXPECT_EQ(edited({.frequency_penalty = -0.5F}), std::vector<float>({4, 4, 2, -0.5F}));
  EXPECT_EQ(edited({.repetition_penalty = 2}), std::vector<float>({2, 1.5F, 2, -2}));
  EXPECT_EQ(edited({.logit_bias = {{2, 3.5F}}}), std::vector<float>({4, 3, 5.5F, -1}));
  EXPECT_EQ(edited({.presence_penalty = 1, .repetition_penalty = 2, .logit_bias = {{0, 2}, {3, 5}}}),
            std::vector<float>({3, 0.5F, 2, 1}));
}

// For a vocabulary of 70.
Sampling sampling_for(const Request& request, const std::vector<uint32_t>& allowed = {}) {
  Sequence sequence{.shared = std::make_shared<RequestState>(RequestState{.request = request, .prompt_length = 1}),
                    .tokens = {5}};
  SamplingBuilder builder(70);
  builder.add_next_token(sequence, allowed);
  return builder.sampling();
}

TEST(SamplingBuilder, AGreedyRequestAsksOnlyForTheBestToken) {
  const Sampling sampling = sampling_for({.sampling = {.temperature = 1e-6F}, .stop_tokens = {3}});
  EXPECT_FALSE(sampling.rows.at(0).needs_all_logits());
  EXPECT_TRUE(sampling.edits.empty() && sampling.masks.empty());
}

TEST(SamplingBuilder, MasksJoinTheFilterAndMinTokens) {
  using Words = std::vector<uint32_t>;
  const Words only_3_and_40 = {1U << 3, 1U << 8};
  EXPECT_EQ(sampling_for({}, only_3_and_40).masks, Words({1U << 3, 1U << 8, 0}));
  EXPECT_EQ(sampling_for({.min_tokens = 1, .stop_tokens = {0, 69}}).masks, Words({~1U, ~0U, 0x1F}));
  EXPECT_EQ(sampling_for({.min_tokens = 1, .stop_tokens = {3}}, only_3_and_40).masks, Words({0, 1U << 8, 0}));
  EXPECT_EQ(sampling_for({.min_tokens = 1, .stop_tokens = {3, 40}}, only_3_and_40).masks, Words({1U << 3, 1U << 8, 0}));
  EXPECT_TRUE(fails_with([] { sampling_for({}, {0, 0, 1U << 6, 1}); }, {"no token"}));
}

}  // namespace
}  // namespace nibble::testing
