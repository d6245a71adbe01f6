#include <algorithm>
#include <cmath>

#include "backend/rig.h"

namespace nibble::testing {
namespace {

struct ExpertSpec {
  MatrixSpec gate;
  MatrixSpec up;
  MatrixSpec down;
};

ExpertSpec expert_of(Format format, int64_t hidden, int64_t width, bool bias = false) {
  const MatrixSpec up = {format, width, hidden, false, bias};
  return {up, up, {format, hidden, width, false, bias}};
}

struct ExpertsCase {
  PlainRouter router;
  std::vector<ExpertSpec> distinct;  // the experts take turns with these
  Activation activation = Activation::silu;
  bool norm = true;
  bool accumulate = true;
  bool in_place = false;
  int present_one_in = 1;  // 0 for none
  float logit_size = 2;
  bool tied_logits = false;
  bool gated = true;
  bool shared = false;
  bool one_always_chosen = false;
  std::optional<int> cached_experts;  // if they are in host memory, about how many the GPU has room for
  int tokens = Rig::kTokens;
  std::vector<int> batches = kBatches;

  bool present(int expert) const { return present_one_in != 0 && expert % present_one_in == 0; }
};

// `matrices` has the gate, up and down of each distinct expert.
Row plain_mixture(const ExpertsCase& test, const std::vector<LoadedMatrix>& matrices, const Row& input,
                  std::span<const float> logits, const Rounding& rounding) {
  const auto apply = [&](size_t kind, double factor) {
    Row scaled = input;
    for (Value& value : scaled) value = value * Value{factor};
    Row activated =
        activate(test.activation, matrices[3 * kind + (test.gated ? 0 : 1)].plain.multiply(scaled, rounding),
                 matrices[3 * kind + 1].plain.multiply(scaled, rounding));
    // A square's two factors have the same error.
    for (Value& value : activated) value.variance *= test.gated ? 1 : 2;
    return matrices[3 * kind + 2].plain.multiply(activated, rounding);
  };
  // Experts with the same matrices make the same errors, so their weights are added first.
  std::map<std::pair<size_t, double>, double> weights;
  std::vector<PlainRouter::Choice> choices = test.router.choose(logits);
  if (test.one_always_chosen) choices.push_back({test.router.math.experts, 1});
  for (const auto& [expert, weight] : choices) {
    if (!test.present(expert)) continue;
    const bool on_input = test.router.math.weighs_input;
    weights[{expert % test.distinct.size(), on_input ? weight : 1}] += on_input ? 1 : weight;
  }
  Row sums(input.size());
  for (const auto& [use, weight] : weights) {
    const Row results = apply(use.first, use.second);
    for (size_t col = 0; col < sums.size(); ++col) {
      sums[col] = sums[col] + results[col] * rounded({weight}, rounding.storage);
    }
  }
  return sums;
}

void check_expert_steps(const Target& target, const ExpertsCase& test) {
  Rig rig(target, std::ranges::max(test.batches));
  const int hidden = test.distinct[0].gate.input_width();
  std::vector<LoadedMatrix> matrices;
  for (ExpertSpec expert : test.distinct) {
    int64_t bytes = 0;
    for (MatrixSpec* spec : {&expert.gate, &expert.up, &expert.down}) {
      spec->in_host = test.cached_experts.has_value();
      bytes += rig.backend().costs().matrix_bytes(spec->encoding(target));
    }
    rig.expert_cache().bytes = std::max(rig.expert_cache().bytes, bytes * test.cached_experts.value_or(0));
    std::ranges::move(rig.load({{expert.gate, expert.up}}, expert.gate.rows), std::back_inserter(matrices));
    std::ranges::move(rig.load({{expert.down}}), std::back_inserter(matrices));
  }
  const RouterMath& router = test.router.math;
  std::vector<std::optional<Expert>> experts(router.experts + (test.one_always_chosen ? 1 : 0));
  for (int expert = 0; expert < std::ssize(experts); ++expert) {
    const LoadedMatrix* own = &matrices[expert % test.distinct.size() * 3];
    if (test.present(expert)) experts[expert] = {test.gated ? own[0].matrix : kAbsent, own[1].matrix, own[2].matrix};
  }

  const int logit_width = router.experts + (test.shared ? 1 : 0);
  std::vector<float> logit_table = random_floats(int64_t{Rig::kTokens} * logit_width, 1, test.logit_size);
  if (test.tied_logits) std::ranges::transform(logit_table, logit_table.begin(), [](float x) { return std::round(x); });
  const std::vector<float> earlier = random_floats(int64_t{Rig::kTokens} * hidden, 2, 0.1F);
  const auto norm = test.norm ? std::optional(random_norm(hidden, 3)) : std::nullopt;
  const Feed logits = rig.feed(logit_table, logit_width);
  const std::vector<float> shared = random_floats(int64_t{Rig::kTokens} * hidden, 4);
  const BufferRef shared_buffer = test.shared ? rig.feed(shared, hidden).buffer : kAbsent;
  const Feed output = rig.feed(earlier, hidden);
  const Feed input = test.in_place ? rig.feed(earlier, hidden) : rig.random_feed(hidden, 3);
  rig.add(MoeOp{test.in_place ? output.buffer : input.buffer, hidden, rig.load(norm), logits.buffer, router,
                rig.load(test.router.selection_bias), rig.load(test.router.expert_factors), experts, test.activation,
                output.buffer, test.accumulate, shared_buffer});

  Rounding rounding = target.rounding();
  rounding.w8a8 = rig.uses_w8a8(test.distinct[0].up, test.batches[0] * router.top_k, router.experts);
  std::map<int32_t, Row> known;
  for (size_t index = 0; index < test.batches.size(); ++index) {
    Step step = rig.random_step(test.batches[index]);
    for (int32_t& token : step.tokens) token %= test.tokens;
    rig->forward(step);
    const Results given = rig.read(input);
    const Results given_logits = rig.read(logits);
    const auto expected = [&](size_t row) {
      const int32_t token = step.tokens[row];
      Row& sums = known[token];
      if (!sums.empty()) return sums;
      sums = plain_mixture(test, matrices, normalize(exact(given[row]), norm), given_logits[row].first(router.experts),
                           rounding);
      for (int col = 0; test.shared && col < hidden; ++col) {
        sums[col] = sums[col] + rounded({shared[token * hidden + col] / (1 + std::exp(-given_logits[row].back()))},
                                        rounding.arithmetic);
      }
      for (int col = 0; test.accumulate && col < hidden; ++col) {
        sums[col] = sums[col] + rounded({earlier[token * hidden + col]}, rounding.arithmetic);
      }
      return sums;
    };
    ASSERT_TRUE(matches(rig.read(output), rounding.arithmetic, expected)) << "at step " << index;
  }
}

void check_experts(const Target& target, const std::string& name, const ExpertsCase& test) {
  run_case(name, [&] { check_expert_steps(target, test); });
}

TEST_P(Ops, ExpertsRouters) {
  const auto check_with = [](const char* name, const PlainRouter& router, float logit_size = 2, bool tied = false) {
    check_experts(target(), name,
                  {.router = router,
                   .distinct = std::vector(std::min(router.math.experts, 11), expert_of(kBf16, 64, 32)),
                   .logit_size = logit_size,
                   .tied_logits = tied,
                   .batches = {1, 2, 7, 33, 130, 1, 7}});
  };
  constexpr RouterScore kSigmoid = RouterScore::sigmoid;
  check_with("softmax", {{8, 2}});
  check_with("softmax, renormalized", {{.experts = 11, .top_k = 3, .renormalize = true}});
  check_with("softmax with a bias", {{11, 3}, random_floats(11, 1, 0.2F)});
  check_with("expert factors", {.math = {11, 4}, .expert_factors = random_floats(11, 2, 0.3F, 1)});
  check_with("sigmoid with a bias and a scale", {{33, 4, kSigmoid, 0, true, 2.5F}, random_floats(33, 3, 0.3F)});
  check_with("capped logits", {{9, 2, kSigmoid, 3, true}});
  check_with("saturated sigmoid", {{100, 2, kSigmoid}}, 15);
  check_with("tied logits", {{70, 5}}, 1, true);
  check_with("weights on the input", {{.experts = 6, .top_k = 1, .score = kSigmoid, .weighs_input = true}});
  check_with("two weights on the input", {{.experts = 6, .top_k = 2, .weighs_input = true}});
  check_with("groups", {{.experts = 12, .top_k = 3, .score = kSigmoid, .groups = 4, .top_groups = 2},
                        random_floats(12, 4, 0.3F)});
  check_with("DeepSeek's groups", {{256, 8, kSigmoid, 0, true, 2.5F, false, 8, 4}, random_floats(256, 5, 0.1F)});
  check_with(
      "groups that straddle lanes",
      {{.experts = 150, .top_k = 5, .score = kSigmoid, .groups = 3, .top_groups = 1}, random_floats(150, 6, 0.1F)});
  check_with("all are chosen", {{3, 3}});
  check_with("the most experts", {{.experts = kMaxExperts, .top_k = kMaxTopK, .renormalize = true}});
}

TEST_P(Ops, ExpertsEncodings) {
  int index = 0;
  for (const Format& format : {kGptq, kAwq, kInt8, kMxfp4, kNvfp4, kFp8, kNf4, kBf16, Format{CodeKind::f16},
                               Format{CodeKind::f32}, Format{CodeKind::int8, ScaleKind::f32, kOneGroupPerRow, true}}) {
    const ExpertSpec expert = index % 2 == 0 ? expert_of(format, 128, 64) : expert_of(format, 136, 44, true);
    check_experts(target(), expert.gate.name(),
                  {.router = {{.experts = 5, .top_k = 2, .renormalize = true}},
                   .distinct = std::vector(5, expert),
                   .activation = static_cast<Activation>(index % 3),
                   .norm = index % 4 != 1,
                   .accumulate = index % 5 != 2});
    ++index;
  }
}

TEST_P(Ops, ExpertsAddToTheirOwnInput) {
  const std::vector distinct(3, expert_of(kGptq, 128, 64));
  check_experts(target(), "many choices", {.router = {{12, 8}}, .distinct = distinct, .in_place = true});
  check_experts(target(), "one choice",
                {.router = {{.experts = 6, .top_k = 1, .weighs_input = true}},
                 .distinct = distinct,
                 .in_place = true,
                 .present_one_in = 2});
}

TEST_P(Ops, ExpertsWithoutGates) {
  check_experts(target(), "ReLU squared",
                {.router = {{6, 2}},
                 .distinct = {expert_of(kNvfp4, 128, 80), expert_of(kNvfp4, 128, 48)},
                 .activation = Activation::relu,
                 .gated = false});
}

TEST_P(Ops, ExpertsBesideASharedOne) {
  const PlainRouter router = {.math = {32, 4, RouterScore::sigmoid, 0, true, 1.8F},
                              .expert_factors = random_floats(32, 1, 0.3F, 1)};
  for (const int one_in : {1, 2}) {
    check_experts(target(), "always chosen",
                  {.router = router,
                   .distinct = std::vector(3, expert_of(kGptq, 128, 64)),
                   .present_one_in = one_in,
                   .one_always_chosen = true});
  }
  check_experts(target(), "gated",
                {.router = {{8, 2}}, .distinct = std::vector(3, expert_of(kGptq, 132, 64)), .shared = true});
}

// A GPU keeps these in shared memory. Widths end within a tile and within a unit.
TEST_P(Ops, ExpertsForAFewTokens) {
  int index = 0;
  for (const Format& format : {kGptq, kAwq, kInt8, kMxfp4, kNvfp4, kFp8, kBf16, Format{CodeKind::f16}}) {
    const ExpertSpec expert = index % 2 == 0 ? expert_of(format, 264, 40, true) : expert_of(format, 136, 424);
    const int experts = index % 3 == 0 ? 70 : 9;
    check_experts(target(), expert.gate.name(),
                  {.router = {{.experts = experts, .top_k = 1 + index, .renormalize = true}},
                   .distinct = std::vector(3, expert),
                   .norm = index % 4 != 1,
                   .accumulate = index % 3 != 2,
                   .present_one_in = index % 4 == 2 ? 2 : 1,
                   .shared = index % 4 == 0,
                   .one_always_chosen = index % 4 >= 2,
                   .batches = {1, 2, 1, 3, 1, 2}});
    ++index;
  }
}

TEST_P(Ops, ExpertsThatDiffer) {
  constexpr int64_t kHidden = 192;
  ExpertsCase test = {.router = {{7, 3}}};
  test.distinct = {expert_of(kGptq, kHidden, 128),
                   expert_of(kInt8, kHidden, 40),
                   expert_of(kBf16, kHidden, 72, true),
                   {{kMxfp4, 96, kHidden}, {kAwq, 96, kHidden, true}, {kFp8, kHidden, 96}},
                   {{kGptq, 130, kHidden, true}, {kGptq, 130, kHidden, true, true}, {kAwq, kHidden, 130, true}}};
  check_experts(target(), "mixed encodings and widths", test);
  test.present_one_in = 2;
  check_experts(target(), "some absent", test);
  test.accumulate = false;
  check_experts(target(), "some absent, replacing", test);
  test.present_one_in = 0;
  check_experts(target(), "all absent, replacing", test);
}

TEST_P(Ops, ExpertsWithTransforms) {
  ExpertSpec rotated = expert_of(kAwq, 128, 64);
  rotated.gate.transforms = rotated.up.transforms = {.input = {64}, .output = {32}};
  rotated.down.transforms = {.input = {32}, .output = {64}};
  ExpertSpec smoothed = expert_of(kNvfp4, 128, 64);
  smoothed.gate.transforms.input_factors = random_floats(128, 1, 0.3F, 1);
  smoothed.up.transforms.input_factors = random_floats(128, 2, 0.3F, 1);
  smoothed.down.transforms.input_factors = random_floats(64, 3, 0.3F, 1);
  check_experts(target(), "rotations", {.router = {{4, 2}}, .distinct = {rotated, rotated}});
  check_experts(target(), "input factors",
                {.router = {{4, 2}}, .distinct = {smoothed, expert_of(kNvfp4, 128, 64), smoothed}});
}

// With no cache the CPU computes them all. A small one evicts in every step, and one that holds the layer streams it.
TEST_P(Ops, ExpertsInHostMemory) {
  if (target().device != DeviceKind::cuda) GTEST_SKIP() << "only CUDA leaves experts to the host";
  ExpertSpec mixed = {{kAwq, 72, 200, true}, {kFp8, 72, 200, false, true}, {kNf4, 200, 72, true}};
  for (const int cached : {0, 3, 12, 20}) {
    const auto check_case = [&](const std::string& name, ExpertsCase test) {
      test.cached_experts = cached;
      check_experts(target(), name + " with room for " + std::to_string(cached), test);
    };
    check_case("int4",
               {.router = {{20, 4}}, .distinct = std::vector(7, expert_of(kGptq, 264, 136, true)), .in_place = true});
    check_case("mixed", {.router = {{20, 3}},
                         .distinct = {mixed, expert_of(kMxfp4, 200, 40), expert_of(kBf16, 200, 64)},
                         .activation = Activation::clamped_swish,
                         .accumulate = false,
                         .present_one_in = 2,
                         .shared = true});
    check_case("weighing the input", {.router = {{.experts = 19, .top_k = 1, .weighs_input = true}},
                                      .distinct = std::vector(5, expert_of(kInt8, 136, 96))});
    check_case("ungated", {.router = {{19, 2}},
                           .distinct = std::vector(5, expert_of(kFp8, 136, 96)),
                           .activation = Activation::relu,
                           .gated = false,
                           .one_always_chosen = true});
  }
}

TEST_P(Ops, ExpertsW8A8) {
  if (!target().gpu()) GTEST_SKIP() << "only a GPU has 8-bit tensor cores";
  for (const Format& format : {kFp8, kFp8Blocks, Format{CodeKind::int8, ScaleKind::bf16}}) {
    ExpertSpec expert = expert_of(format, 1096, 904, true);
    expert.gate.w8a8 = expert.up.w8a8 = expert.down.w8a8 = true;
    check_experts(target(), "many rows", {.router = {{8, 2}}, .distinct = {expert, expert}, .batches = {280, 600}});
    check_experts(target(), "some absent",
                  {.router = {{8, 2}}, .distinct = {expert}, .present_one_in = 2, .batches = {600}});
    check_experts(target(), "few rows", {.router = {{8, 2}}, .distinct = {expert, expert}, .batches = {1, 33}});
  }
}

void check_real_experts(const Target& target, const ExpertSpec& expert, ExpertsCase test) {
  test.distinct.assign(expert.gate.rows > 2000 || !target.gpu() ? 2 : 3, expert);
  test.tokens = target.gpu() ? 11 : 5;
  if (!target.gpu()) test.batches = {1, 9};
  check_experts(target, expert.gate.name(), test);
}

TEST_P(Ops, ExpertsOfLaguna) {
  const PlainRouter router = {{256, 8, RouterScore::sigmoid, 0, true, 2.5F}, random_floats(256, 1, 0.1F)};
  for (const Format& format : {kInt4, kInt8}) check_real_experts(target(), expert_of(format, 2048, 512), {router});
}

TEST_P(Ops, ExpertsOfGlmFlash) {
  const PlainRouter router = {{64, 4, RouterScore::sigmoid, 0, true, 1.8F}, random_floats(64, 1, 0.1F)};
  check_real_experts(target(), expert_of(kInt4, 2048, 1536),
                     {.router = router, .in_place = true, .one_always_chosen = true});
}

TEST_P(Ops, ExpertsOfGemma4) {
  const PlainRouter router = {{.experts = 128, .top_k = 8, .renormalize = true}, {}, random_floats(128, 1, 0.2F, 1)};
  check_real_experts(target(), expert_of(kGptq, 2816, 704),
                     {.router = router, .activation = Activation::gelu_tanh, .accumulate = false});
}

// The reference is slow at the full width, so the CPU takes one rank's part of sixteen.
TEST_P(Ops, ExpertsOfScout) {
  const PlainRouter router = {{.experts = 16, .top_k = 1, .score = RouterScore::sigmoid, .weighs_input = true}};
  check_real_experts(target(), expert_of(kMxfp4, 5120, target().gpu() ? 8192 : 512), {router});
}

}  // namespace
}  // namespace nibble::testing
