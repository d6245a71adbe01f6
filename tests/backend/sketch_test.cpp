#include <fmt/core.h>

#include <algorithm>

#include "backend/cpu/ops/matmul.h"
#include "backend/cpu/ops/sketch_sampler.h"
#include "backend/rig.h"

namespace nibble::testing {
namespace {

constexpr int kVocab = 16387;
constexpr int kHeadWidth = 288;

enum class Rows : uint8_t {
  random,   // flat logits, so that many tokens are within the sketch's error of one another
  trained,  // a large shared part, uneven columns and peaked logits
  cloned,   // few distinct rows, so that errors do not average out, and logits tie
};

class Bf16Source final : public MatrixSource {
 public:
  explicit Bf16Source(Rows kind) : values_(random_floats(int64_t{kVocab} * kHeadWidth, 1, 0.05F)) {
    encoding_ = MatrixSpec{kBf16, kVocab, kHeadWidth}.encoding({});
    const std::vector<float> mean = random_floats(kHeadWidth, 2, 0.5F);
    for (size_t at = 0; at < values_.size(); ++at) {
      if (kind == Rows::trained) {
        values_[at] = mean[at % kHeadWidth] + values_[at] * (at % kHeadWidth % 50 == 0 ? 12.0F : 3.0F);
      }
      if (kind == Rows::cloned) values_[at] = values_[at % (size_t{300} * kHeadWidth)];
    }
  }

  void read(int64_t first_row, int64_t rows, const RowBlock& block) const override {
    cpu::supported_kernels().front()->narrow_to_bf16(&values_[first_row * kHeadWidth], block.codes, rows * kHeadWidth);
  }

 private:
  std::vector<float> values_;
};

// One input's logits, whole and as the sketch has them.
class SketchedHead {
 public:
  SketchedHead(const cpu::Kernels& kernels, Rows kind) : context_{kernels, pool_, Precision::fast} {
    const Bf16Source source(kind);
    head_ = std::move(cpu::load_matrices({{{&source}}}, pool_)[0]);
    sketch_ = cpu::make_sketch(context_, *head_, true).value();
  }

  void take_input(int seed, float cap) {
    input_ = random_floats(kHeadWidth, 10 + seed);
    if (seed % 3 == 0) input_[seed] = 12;
    cap_ = cap;
    estimates_ = multiply(*sketch_.matrix);
    logits_ = multiply(*head_);
    if (cap != 0) context_.kernels.soft_cap(logits_.data(), kVocab, cap);
  }

  const std::vector<float>& logits() const { return logits_; }
  cpu::SketchedLogits sketched(int most_rescored) const {
    return {context_.kernels, *head_, sketch_, input_.data(), estimates_.data(), cap_, most_rescored};
  }

 private:
  std::vector<float> multiply(const cpu::CpuMatrix& matrix) const {
    std::vector<float> results(kVocab);
    const cpu::Product product = {.input = {input_.data(), kHeadWidth, 1}, .matrix = &matrix, .output = results.data()};
    cpu::Matmul(context_).run({&product, 1});
    return results;
  }

  ThreadPool pool_{1};
  cpu::Context context_;
  std::unique_ptr<cpu::CpuMatrix> head_;
  cpu::Sketch sketch_;
  float cap_ = 0;
  std::vector<float> input_;
  std::vector<float> estimates_;
  std::vector<float> logits_;
};

class CpuSketch : public ::testing::TestWithParam<Rows> {
 protected:
  void SetUp() override {
    if (!kernels().has_integer_dots) GTEST_SKIP() << "this processor has no integer kernels";
  }
  static const cpu::Kernels& kernels() { return *cpu::supported_kernels().back(); }
};

std::string name_of(const ::testing::TestParamInfo<Rows>& test) {
  return test.param == Rows::random ? "random" : test.param == Rows::trained ? "trained" : "cloned";
}

INSTANTIATE_TEST_SUITE_P(Heads, CpuSketch, ::testing::Values(Rows::random, Rows::trained, Rows::cloned), name_of);

TEST_P(CpuSketch, BoundsEveryLogitAndRescoresToTheBit) {
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    if (!kernels->has_integer_dots) continue;
    SketchedHead head(*kernels, GetParam());
    for (int seed = 0; seed < 12; ++seed) {
      SCOPED_TRACE(fmt::format("{}, seed {}", kernels->name, seed));
      head.take_input(seed, seed % 2 == 0 ? 0 : 30);
      cpu::SketchedLogits sketched = head.sketched(kVocab);
      std::vector<float> values;
      ASSERT_TRUE(sketched.bound(values));
      EXPECT_TRUE(std::ranges::equal(values, head.logits(), std::greater_equal()));
      const std::vector<int32_t> tokens = shuffled(kVocab, seed);
      ASSERT_TRUE(sketched.rescore(tokens, values.data()));
      EXPECT_TRUE(std::ranges::equal(values, tokens, {}, {}, [&](int32_t token) { return head.logits()[token]; }));
      EXPECT_FALSE(sketched.rescore(std::span(tokens).first(1), values.data()));
    }
  }
}

// Edits both lift tokens from far behind and hold the best ones back.
Sampling with_constraints(SamplingRow row, std::span<const float> logits, int seed) {
  Sampling sampling;
  if (seed % 2 == 1) {
    const std::vector<int32_t> best = cpu::leaders(logits, 600);
    for (const int place : {0, 2, 3, 7}) sampling.edits.push_back({best[place], 0, 1.3F, 0.5F});
    for (const int place : {599, 400}) sampling.edits.push_back({best[place], logits[best[1]] - logits[best[place]]});
    row.edits = static_cast<int>(sampling.edits.size());
  }
  if (seed % 4 >= 2) {
    row.first_mask_word = 0;
    for (int word = 0; word < ceil_div(kVocab, 32); ++word) {
      sampling.masks.push_back(seed % 8 < 4 || word == 9 ? static_cast<uint32_t>(mix_bits(word)) : 0);
    }
  }
  sampling.rows = {row};
  return sampling;
}

TEST_P(CpuSketch, ChoosesWhatTheWholeHeadDoesFromFewLogits) {
  constexpr int kInputs = 16;
  constexpr int kDraws = 40;
  SketchedHead head(kernels(), GetParam());
  cpu::Sampler whole(kernels(), Precision::fast);
  cpu::SketchSampler sampler(kernels());
  const std::vector<SamplingRow> rows = {
      {},         {1},           {0.7F, 0.9F},     {1, 0.5F},           {1.5F, 0.99F},
      {1, 1e-6F}, {1, 0.8F, 40}, {1, 1, 0, 0.05F}, {1, 0.9F, 0, 0.02F}, {0.01F, 0.9F}};
  std::vector<int> chosen(rows.size());
  uint64_t draws = 0;
  for (int seed = 0; seed < kInputs; ++seed) {
    head.take_input(seed, seed % 5 == 0 ? 30 : 0);
    for (size_t index = 0; index < rows.size(); ++index) {
      Sampling sampling = with_constraints(rows[index], head.logits(), seed);
      SamplingRow& row = sampling.rows[0];
      for (int draw = 0; draw < kDraws; ++draw) {
        row.random = ++draws;
        cpu::SketchedLogits sketched = head.sketched(kVocab / 4);
        const std::optional<cpu::BestToken> best = sampler.choose(sketched, sampling, row);
        if (!best) continue;
        ASSERT_EQ(best->token, whole.sample(head.logits(), sampling, row, {}).token) << seed << ", row " << index;
        ++chosen[index];
      }
    }
  }
  EXPECT_EQ(chosen[0], kInputs * kDraws);
  for (size_t index = 0; index < rows.size(); ++index) EXPECT_GT(chosen[index], kInputs * kDraws * 3 / 4) << index;
}

// What a trained head's rows share would otherwise take most of the 4 bits.
TEST_P(CpuSketch, GreedyDecodingRescoresFewTokens) {
  SketchedHead head(kernels(), GetParam());
  cpu::SketchSampler sampler(kernels());
  for (int seed = 0; seed < 30; ++seed) {
    head.take_input(seed, 0);
    cpu::SketchedLogits sketched = head.sketched(GetParam() == Rows::cloned ? kVocab / 4 : kVocab / 50);
    const cpu::BestToken best = sampler.choose(sketched, {}, {}).value_or(cpu::BestToken{kAbsent});
    EXPECT_EQ(best.token, std::ranges::max_element(head.logits()) - head.logits().begin()) << "seed " << seed;
    EXPECT_EQ(best.logit, std::ranges::max(head.logits()));
  }
}

}  // namespace
}  // namespace nibble::testing
