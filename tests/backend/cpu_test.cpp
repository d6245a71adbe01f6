#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/matmul.h"
#include "backend/cpu/sketch.h"
#include "backend/rig.h"
#include "quant/random_source.h"
#include "support/errors.h"

namespace nibble::cpu::avx512 {
Kernels emulated_amx_kernels();
}

// What the CPU promises beyond the contract of every backend.
namespace nibble::testing {
namespace {

constexpr int kHidden = 136;
constexpr int kPrompt = 150;

// One layer with every kind of op, in which each sequence has its own pages.
class SmallModel {
 public:
  SmallModel(const Target& target, int threads) : rig_(target, Work(target, 700, kHidden), nullptr, threads) {
    const std::vector<MatrixSpec> specs = {{kGptq, 96, kHidden}, {kBf16, 48, kHidden}, {kFp8, 48, kHidden},
                                           {kAwq, kHidden, 96},  {kBf16, 3, kHidden},  {kNvfp4, 70, kHidden},
                                           {kInt8, 70, kHidden}, {kNf4, kHidden, 70},  {kBf16, 99, kHidden}};
    for (const LoadedMatrix& loaded : rig_.load(specs, 0)) matrices_.push_back(loaded.matrix);
    experts_ = rig_->group_experts({{{matrices_[5], matrices_[6], matrices_[7]},
                                     {matrices_[6], matrices_[5], matrices_[7]},
                                     {matrices_[5], matrices_[5], matrices_[7]}}});
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  // Returns the logits of the prompt's tokens from `first`, run after the `others` rows of another sequence.
  std::vector<float> run(int first, int count, int others) {
    Step step = rig_.random_step(others);
    step.sequences.clear();
    if (others != 0) step.sequences.push_back({0, others, 0, {{0, std::span(pages_).subspan(20)}}});
    step.sequences.push_back({others, count, first, {{0, pages_}}});
    for (int token = 0; token < count; ++token) {
      step.tokens.push_back((first + token) * 7 % Rig::kTokens);
      step.output_rows.push_back(others + token);
    }
    rig_->run(step, [&] { issue(); });
    return {rig_->all_logits().begin(), rig_->all_logits().end()};
  }

 private:
  void issue() {
    const Norm norm = {.epsilon = 1e-5F};
    const std::span<const Matrix* const> matrices = matrices_;
    hidden_.issue();
    rig_->project({hidden_.buffer, norm, matrices.first(3), wide_});
    rig_->attend({.projected = wide_,
                  .math = {4, 2, 24, 0.3F, {MaskKind::sliding, 100}, {12, false, 12}},
                  .frequencies = frequencies_,
                  .cache = cache_,
                  .output = narrow_});
    rig_->project({narrow_, {}, matrices.subspan(3, 1), hidden_.buffer, true});
    rig_->gated({hidden_.buffer, norm, matrices[5], matrices[6], Activation::silu, narrow_});
    rig_->project({narrow_, {}, matrices.subspan(7, 1), hidden_.buffer, true});
    rig_->project({hidden_.buffer, norm, matrices.subspan(4, 1), narrow_});
    rig_->experts(
        {.input = hidden_.buffer, .router_logits = narrow_, .router = {3, 3}, .experts = experts_, .output = wide_});
    rig_->logits({wide_, norm, matrices[8], 30});
  }

  Rig rig_;
  std::vector<const Matrix*> matrices_;
  const ExpertSet* experts_ = nullptr;
  std::array<int32_t, 60> pages_{};
  Feed hidden_ = rig_.random_feed(kHidden);
  Buffer* wide_ = rig_.buffer(192, true);
  Buffer* narrow_ = rig_.buffer(96, true);
  const Vector* frequencies_ = rig_.load(random_floats(12, 1));
  KvCache* cache_ = rig_->make_cache({2, 24}, 60, {});
};

TEST(CpuFloat32, ResultsDoNotDependOnBatchesChunksOrThreads) {
  for (const Target& target : cpu_targets()) {
    if (target.precision != Precision::float32) continue;
    const std::vector<float> whole = SmallModel(target, 1).run(0, kPrompt, 0);
    ASSERT_TRUE(std::ranges::all_of(whole, [](float logit) { return std::isfinite(logit) && logit != 0; }));
    for (const auto& [chunk, others] : {std::pair{1, 0}, {1, 5}, {7, 2}, {37, 0}, {64, 1}, {150, 530}}) {
      SmallModel model(target, 3);
      std::vector<float> pieces;
      for (int first = 0; first < kPrompt; first += chunk) {
        std::ranges::copy(model.run(first, std::min(chunk, kPrompt - first), others), std::back_inserter(pieces));
      }
      EXPECT_TRUE(pieces == whole) << target.name() << ", in chunks of " << chunk << " beside " << others << " rows";
    }
  }
}

// With inputs that int8 holds exactly, the integer kernels must be as accurate as the plain ones. Neighbouring blocks
// differ a thousandfold, every value of some tokens is at the limit, and other tokens have outliers of any value.
void check_whole_inputs(const Target& target, const Format& format) {
  constexpr int kInputs = 640;
  std::vector<float> inputs(size_t{Rig::kTokens} * kInputs);
  for (size_t at = 0; at < inputs.size(); ++at) {
    const bool extreme = at % 16 == 3 || at / kInputs % 4 == 0;
    const int value = extreme ? (at / kInputs % 8 == 0 ? 127 : -127) : static_cast<int>(mix_bits(at) % 255) - 127;
    inputs[at] = std::ldexp(static_cast<float>(value), at / 128 % 3 == 0 ? 4 : -6);
    if (at / kInputs % 3 == 1 && at % 97 == 5 && at % 16 != 3) inputs[at] = value < 0 ? -123456.7F : 234567.8F;
  }
  Rig rig(target, Work(target, 20, kInputs));
  const LoadedMatrix matrix = rig.load({{{format, 70, kInputs}}})[0];
  const Feed input = rig.feed(inputs, kInputs);
  Buffer* output = rig.buffer(70, true);
  const Rounding plain = Target{.precision = Precision::float32}.rounding();
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 20}) {
    rig->run(rig.random_step(rows), [&] {
      input.issue();
      rig->project({input.buffer, {}, {&matrix.matrix, 1}, output});
    });
    const Results given = rig.read(input);
    ASSERT_TRUE(matches(rig.read(output, 70), plain.arithmetic,
                        [&](size_t row) { return matrix.plain.multiply(exact(given[row]), plain); }));
  }
}

TEST_P(CpuOps, IntegerProductsAreExact) {
  for (const Format& format : {kGptq, kAwq, kInt8, kMxfp4, kNvfp4, Format{CodeKind::int8, ScaleKind::f32, 0, true}}) {
    run_case(MatrixSpec{format}.name(), [&] { check_whole_inputs(target(), format); });
  }
}

// Alone, a row takes several slabs at a time. Their number here is odd, and the last is narrow.
TEST_P(CpuOps, ARowAloneGivesTheBitsThatItDoesInABatch) {
  constexpr int kInputs = 384;
  constexpr int kRows = 66 * cpu::kSlabRows + 5;
  std::vector<float> inputs = random_floats(int64_t{Rig::kTokens} * kInputs, 1);
  inputs[7] = 300;
  for (const Format& format : {kGptq, kAwq, kInt8, kMxfp4, kNvfp4, kBf16}) {
    Rig rig(target(), Work(target(), 2, kInputs));
    const auto pair = rig.load({{{format, kRows, kInputs, false, true}, {kAwq, kRows, kInputs}}}, kRows);
    const Feed input = rig.feed(inputs, kInputs);
    Buffer* output = rig.buffer(kRows, true);
    const auto first_row = [&](std::vector<int32_t> tokens) {
      rig->run({.tokens = std::move(tokens)}, [&] {
        input.issue();
        rig->gated({input.buffer, {}, pair[0].matrix, pair[1].matrix, Activation::silu, output});
      });
      std::vector<float> values = rig.read(output, kRows).values;
      values.resize(kRows);
      return values;
    };
    const std::vector<float> alone = first_row({0});
    EXPECT_TRUE(alone == first_row({0, 1})) << MatrixSpec{format}.name();
  }
}

// Rows that are mostly zeros have more outliers than a list holds.
TEST_P(CpuOps, SparseAndEmptyRows) {
  constexpr int kInputs = 256;
  std::vector<float> inputs = random_floats(int64_t{Rig::kTokens} * kInputs, 1);
  for (size_t at = 0; at < inputs.size(); ++at) inputs[at] *= at * 7 % kInputs < at / kInputs ? 1 : 0;
  Rig rig(target(), Work(target(), Rig::kTokens, kInputs));
  const LoadedMatrix matrix = rig.load({{{kGptq, 64, kInputs}}})[0];
  const Feed input = rig.feed(inputs, kInputs);
  Buffer* output = rig.buffer(64, true);
  rig->run({.tokens = shuffled(Rig::kTokens, 1)}, [&] {
    input.issue();
    rig->project({input.buffer, {}, {&matrix.matrix, 1}, output});
  });
  const Results given = rig.read(input);
  EXPECT_TRUE(matches(rig.read(output, 64), 0,
                      [&](size_t row) { return matrix.plain.multiply(exact(given[row]), target().rounding()); }));
}

TEST_P(CpuOps, RoundingInputsDoesNotHideNaN) {
  Rig rig(target(), Work(target(), 1, 128));
  std::vector<float> inputs = random_floats(128, 1);
  inputs[77] = std::nanf("");
  const Feed input = rig.feed(inputs, 128);
  const Matrix* matrix = rig.load({{{kGptq, 8, 128}}})[0].matrix;
  Buffer* output = rig.buffer(8, true);
  rig->run({.tokens = {0}}, [&] {
    input.issue();
    rig->project({input.buffer, {}, {&matrix, 1}, output});
  });
  for (const float value : rig.read(output, 8).values) EXPECT_TRUE(std::isnan(value));
}

// Random weights leave many tokens within the sketch's error of the best, so its own favourite is often wrong.
TEST(CpuSketch, FindsTheBestTokenAmongFewCandidates) {
  constexpr int kVocab = 16384;
  constexpr int kWidth = 256;
  const cpu::Kernels& kernels = *cpu::supported_kernels().back();
  if (!kernels.has_integer_dots) GTEST_SKIP() << "this processor has no integer kernels";
  ThreadPool pool(2);
  const cpu::Context context = {kernels, pool, Precision::fast};
  const RandomSource source(MatrixSpec{kBf16, kVocab, kWidth}.encoding({}), 1);
  const auto head = std::move(cpu::load_matrices({{{&source}}}, pool)[0]);
  const std::optional<cpu::Sketch> sketch = cpu::make_sketch(context, *head);
  ASSERT_TRUE(sketch.has_value());
  const auto multiply = [&](const cpu::CpuMatrix& matrix, const std::vector<float>& input) {
    const cpu::InputForm form = kernels.input_form(matrix.weights, 1, true);
    std::vector<std::byte> prepared(form.token_bytes);
    kernels.prepare(input.data(), form, prepared.data(), 0, 1);
    std::vector<float> products(kVocab);
    for (int64_t slab = 0; slab < matrix.slabs(); ++slab) {
      kernels.multiply(matrix.weights, slab, form, prepared.data(), 1, &products[slab * cpu::kSlabRows]);
    }
    return products;
  };
  int corrected = 0;
  for (int seed = 0; seed < 60; ++seed) {
    std::vector<float> input = random_floats(kWidth, seed);
    if (seed % 3 == 0) input[seed] = 12;
    const std::vector<float> logits = multiply(*head, input);
    const std::vector<float> estimates = multiply(*sketch->matrix, input);
    const auto best = cpu::rescore(kernels, *head, *sketch, input.data(), estimates, 0, kVocab / 20);
    ASSERT_TRUE(best.has_value()) << "seed " << seed;
    EXPECT_EQ(best->token, std::ranges::max_element(logits) - logits.begin());
    EXPECT_EQ(best->logit, std::ranges::max(logits));
    corrected += best->token != std::ranges::max_element(estimates) - estimates.begin() ? 1 : 0;
    EXPECT_FALSE(cpu::rescore(kernels, *head, *sketch, input.data(), estimates, 0, 0).has_value());
  }
  EXPECT_GT(corrected, 0);
}

#if defined(__x86_64__)
TEST(CpuAmx, EmulatedProductsEqualThoseOfAvx512) {
  const std::vector<const cpu::Kernels*> supported = cpu::supported_kernels();
  const auto found = std::ranges::find(supported, std::string_view("avx512"), &cpu::Kernels::name);
  if (found == supported.end()) GTEST_SKIP() << "the AMX kernels need AVX-512 around them";
  const cpu::Kernels& plain = **found;
  const cpu::Kernels emulated = cpu::avx512::emulated_amx_kernels();
  ThreadPool pool(2);
  for (const Format& format : {kGptq, kAwq, kInt8, Format{CodeKind::fp4, ScaleKind::e8m0, 64},
                               Format{CodeKind::int8, ScaleKind::f32, kOneGroupPerRow, true}}) {
    const RandomSource source(MatrixSpec{format, 70, 384}.encoding({}), 1);
    const auto matrix = std::move(cpu::load_matrices({{{&source}}}, pool)[0]);
    ASSERT_EQ(emulated.input_form(matrix->weights, 16, true).type, cpu::InputType::int8_rows);
    for (const int tokens : {15, 16, 17, 50, 259}) {
      std::vector<float> inputs = random_floats(int64_t{tokens} * 384, tokens);
      for (size_t at = 0; at < inputs.size(); at += 211) inputs[at] *= 100;
      const auto multiply = [&](const cpu::Kernels& kernels) {
        std::vector<float> results(size_t{70} * tokens);
        const cpu::Product product = {
            .input = {inputs.data(), 384, tokens}, .matrix = matrix.get(), .output = results.data(), .stride = 70};
        cpu::Matmul({kernels, pool, Precision::fast}).run({&product, 1});
        return results;
      };
      EXPECT_TRUE(multiply(emulated) == multiply(plain)) << MatrixSpec{format}.name() << ", " << tokens << " tokens";
    }
  }
}
#endif

// As if a second rank held twice this one's values.
struct Tripling final : Communicator {
  int rank() const override { return 0; }
  int size() const override { return 2; }
  void all_reduce(std::span<float> values) override {
    std::ranges::transform(values, values.begin(), [](float x) { return 3 * x; });
  }
  std::vector<Bytes> all_gather(std::span<const std::byte> part) override {
    return {2, Bytes(part.begin(), part.end())};
  }
};

TEST(CpuBackend, SumsOnlyTheLeadingColumnsOverRanks) {
  const Target target = cpu_targets().back();
  Tripling group;
  Rig rig(target, Work(target, 5, 40), &group);
  const Feed values = rig.random_feed(40);
  const Step step = rig.random_step(5);
  rig->run(step, values.issue);
  std::vector<float> expected = rig.read(values).values;
  for (size_t at = 0; at < expected.size(); ++at) expected[at] *= at % 40 < 25 ? 3 : 1;
  rig->run(step, [&] {
    values.issue();
    rig->all_reduce({values.buffer, 25});
  });
  EXPECT_EQ(rig.read(values).values, expected);
}

TEST(CpuBackend, OneVariableChoosesTheInstructionSet) {
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    setenv("NIBBLE_CPU_ISA", kernels->name, 1);
    EXPECT_EQ(open_cpu_backend({})->name(), fmt::format("CPU ({}, 1 thread)", kernels->name));
  }
  setenv("NIBBLE_CPU_ISA", "mmx", 1);
  EXPECT_TRUE(fails_with([] { open_cpu_backend({}); }, {"NIBBLE_CPU_ISA", "'mmx'", "portable"}));
  unsetenv("NIBBLE_CPU_ISA");
  EXPECT_EQ(&cpu::choose_kernels(), cpu::supported_kernels().back());
}

TEST(CpuBackend, ReleasesEachSourceAfterItsLastRow) {
  struct Counting final : MatrixSource {
    explicit Counting(const Encoding& encoding) { encoding_ = encoding; }
    void read(int64_t /*first_row*/, int64_t rows, const RowBlock& /*block*/) const override { rows_read += rows; }
    void release() const override { rows_at_release += rows_read; }
    mutable std::atomic<int64_t> rows_read = 0;
    mutable std::atomic<int64_t> rows_at_release = 0;
  };
  const Counting packed(MatrixSpec{kGptq, 1000, 128}.encoding({}));
  const Counting dense(MatrixSpec{kBf16, 333, 128}.encoding({}));
  ThreadPool pool(4);
  open_cpu_backend({.pool = &pool})->load_matrices({{{&packed}, {&dense}}});
  EXPECT_EQ(packed.rows_at_release, 1000);
  EXPECT_EQ(dense.rows_at_release, 333);
}

TEST(CpuBackend, CachesMayExceedTheMachinesMemory) {
  const auto backend = open_cpu_backend({});
  const CacheShape shape = {8, 128};
  const auto pages = static_cast<int>(2 * backend->memory().total / backend->costs().page_bytes(shape));
  EXPECT_NE(backend->make_cache(shape, pages, {}), nullptr);
}

}  // namespace
}  // namespace nibble::testing
