#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/ops/matmul.h"
#include "backend/rig.h"
#include "quant/sources/random_source.h"
#include "support/errors.h"

namespace nibble::cpu::avx512 {
Kernels emulated_amx_kernels();
}

// What the CPU promises beyond the contract of every backend.
namespace nibble::testing {
namespace {

constexpr int kLayerWidth = 136;
constexpr int kPrompt = 150;

// One layer with every kind of op, in which each sequence has its own pages.
class SmallModel {
 public:
  SmallModel(const Target& target, int threads) : rig_(target, 700, nullptr, threads) {
    const std::vector<MatrixSpec> specs = {
        {kGptq, 96, kLayerWidth}, {kBf16, 48, kLayerWidth}, {kFp8, 48, kLayerWidth},
        {kAwq, kLayerWidth, 96},  {kBf16, 3, kLayerWidth},  {kNvfp4, 70, kLayerWidth},
        {kInt8, 70, kLayerWidth}, {kNf4, kLayerWidth, 70},  {kBf16, 99, kLayerWidth}};
    std::vector<MatrixRef> matrices;
    for (const LoadedMatrix& loaded : rig_.load(specs, 0)) matrices.push_back(loaded.matrix);
    const Norm norm = {.epsilon = 1e-5F};
    const BufferRef hidden = rig_.random_feed(kLayerWidth).buffer;
    const BufferRef wide = rig_.buffer(192, true);
    const BufferRef narrow = rig_.buffer(96, true);
    rig_.add(ProjectOp{hidden, norm, {matrices[0], matrices[1], matrices[2]}, wide});
    rig_.add(AttentionOp{.projected = wide,
                         .math = {4, 2, 24, 0.3F, {MaskKind::sliding, 100}, {12, false, 12}},
                         .frequencies = rig_.load(random_floats(12, 1)),
                         .cache = rig_.cache({2, 24}, 60),
                         .output = narrow});
    rig_.add(ProjectOp{narrow, {}, {matrices[3]}, hidden, true});
    rig_.add(GatedOp{hidden, norm, matrices[5], matrices[6], Activation::silu, narrow});
    rig_.add(ProjectOp{narrow, {}, {matrices[7]}, hidden, true});
    rig_.add(ProjectOp{hidden, norm, {matrices[4]}, narrow});
    rig_.add(
        MoeOp{.input = hidden,
              .width = kLayerWidth,
              .router_logits = narrow,
              .router = {3, 3},
              .experts = {Expert{matrices[5], matrices[6], matrices[7]}, Expert{matrices[6], matrices[5], matrices[7]},
                          Expert{matrices[5], matrices[5], matrices[7]}},
              .output = wide});
    rig_.add(LogitsOp{wide, norm, matrices[8], 30, 0, 99});
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  // Returns the logits of the prompt's tokens from `first`, run after the `others` rows of another sequence.
  std::vector<float> run(int first, int count, int others) {
    Step step;
    if (others != 0) {
      step.add_sequence(rig_.random_step(others).tokens, 0);
      step.add_table(0, std::span(pages_).subspan(20));
    }
    std::vector<int32_t> tokens;
    for (int token = 0; token < count; ++token) {
      tokens.push_back((first + token) * 7 % Rig::kTokens);
      step.output_rows.push_back(others + token);
    }
    step.add_sequence(tokens, first);
    step.add_table(0, pages_);
    rig_->forward(step);
    const std::span<const float> logits = rig_.sample({std::vector<SamplingRow>(count, {.wants_logits = true})}).logits;
    return {logits.begin(), logits.end()};
  }

 private:
  Rig rig_;
  std::array<int32_t, 60> pages_{};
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
  Rig rig(target, 20);
  const LoadedMatrix matrix = rig.load({{{format, 70, kInputs}}})[0];
  const Feed input = rig.feed(inputs, kInputs);
  const BufferRef output = rig.buffer(70, true);
  rig.add(ProjectOp{input.buffer, {}, {matrix.matrix}, output});
  const Rounding plain = Target{.precision = Precision::float32}.rounding();
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 20}) {
    rig->forward(rig.random_step(rows));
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
  for (const Format& format : {kGptq, kAwq, kInt8, kMxfp4, kNvfp4, kFp8, kFp8Blocks, kBf16}) {
    Rig rig(target(), 2);
    const auto pair = rig.load({{{format, kRows, kInputs, false, true}, {kAwq, kRows, kInputs}}}, kRows);
    const Feed input = rig.feed(inputs, kInputs);
    const BufferRef output = rig.buffer(kRows, true);
    rig.add(GatedOp{input.buffer, {}, pair[0].matrix, pair[1].matrix, Activation::silu, output});
    const auto first_row = [&](std::vector<int32_t> tokens) {
      rig->forward({.tokens = std::move(tokens)});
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
  Rig rig(target(), Rig::kTokens);
  const LoadedMatrix matrix = rig.load({{{kGptq, 64, kInputs}}})[0];
  const Feed input = rig.feed(inputs, kInputs);
  const BufferRef output = rig.buffer(64, true);
  rig.add(ProjectOp{input.buffer, {}, {matrix.matrix}, output});
  rig->forward({.tokens = shuffled(Rig::kTokens, 1)});
  const Results given = rig.read(input);
  EXPECT_TRUE(matches(rig.read(output, 64), 0,
                      [&](size_t row) { return matrix.plain.multiply(exact(given[row]), target().rounding()); }));
}

TEST_P(CpuOps, RoundingInputsDoesNotHideNaN) {
  Rig rig(target(), 1);
  std::vector<float> inputs = random_floats(128, 1);
  inputs[77] = std::nanf("");
  const Feed input = rig.feed(inputs, 128);
  const MatrixRef matrix = rig.load({{{kGptq, 8, 128}}})[0].matrix;
  const BufferRef output = rig.buffer(8, true);
  rig.add(ProjectOp{input.buffer, {}, {matrix}, output});
  rig->forward({.tokens = {0}});
  for (const float value : rig.read(output, 8).values) EXPECT_TRUE(std::isnan(value));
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
  void send(int /*to*/, Bytes /*message*/) override { FAIL(); }
  Bytes receive(int /*from*/) override { throw Error("it has no stages"); }
  void flush() override {}
  std::unique_ptr<Communicator> split(int /*group_size*/) override { throw Error("it has no stages"); }
};

TEST(CpuBackend, SumsABufferOverRanks) {
  const Target target = cpu_targets().back();
  Tripling comm;
  Rig rig(target, 5, &comm);
  const std::vector<float> table = random_floats(int64_t{Rig::kTokens} * 40, 1);
  const Feed values = rig.feed(table, 40);
  rig.add(AllReduceOp{values.buffer});
  rig->forward({.tokens = {0, 1, 2, 3, 4}});
  std::vector<float> expected(table.begin(), table.begin() + 200);
  for (float& value : expected) value *= 3;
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
  constexpr int64_t kSlotBytes = 64 << 10;
  EXPECT_NO_THROW(backend->allocate_pool({static_cast<int>(2 * backend->memory().total / kSlotBytes), 1, kSlotBytes}));
}

}  // namespace
}  // namespace nibble::testing
