#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "backend/bind_ops.h"
#include "backend/rig.h"
#include "quant/sources/decode_source.h"
#include "support/errors.h"

namespace nibble::testing {
namespace {

const std::vector<int> kFewBatches = {1, 7, 130, 1, 7};

void check_embedding(const Target& target, const MatrixSpec& spec, int first_token) {
  const int width = spec.input_width();
  Rig rig(target, 130);
  const LoadedMatrix table = rig.load({{spec}}, 0)[0];
  const EmbedOp op = {table.matrix, first_token, 73.5F, rig.buffer(width, true)};
  rig.add(op);
  for (const int rows : kFewBatches) {
    Step step = rig.random_step(rows);
    for (int32_t& token : step.tokens) token = 5 * token + rows % 5;
    rig->forward(step);
    ASSERT_TRUE(matches(rig.read(op.output, width), target.rounding().operand, [&](size_t row) {
      const int64_t index = step.tokens[row] - first_token;
      if (index < 0 || index >= spec.rows) return Row(width);
      Row values = exact(decode_rows(*table.source, index, 1));
      for (Value& value : values) value.mean *= op.scale;
      return values;
    }));
  }
}

TEST_P(Ops, Embed) {
  size_t index = 0;
  for (int codes = 0; codes <= static_cast<int>(CodeKind::f32); ++codes) {
    for (const Format& format : all_formats(static_cast<CodeKind>(codes))) {
      const bool dense = format.scales == ScaleKind::none;
      if (++index % 3 != 0 && !dense) continue;
      const MatrixSpec spec = {format, 150, index % 2 == 0 ? 256 : 203, index % 4 == 1 && !dense};
      run_case(spec.name(), [&] { check_embedding(target(), spec, index % 5 < 2 ? 0 : 20); });
    }
  }
}

void check_add(const Target& target, AddOp op, const std::optional<PlainNorm>& norm, float scale = 1) {
  Rig rig(target, 130);
  const std::vector<float> earlier = random_floats(int64_t{Rig::kTokens} * op.width, 1);
  const Feed input = rig.random_feed(op.width, 3);
  const Feed output = rig.feed(earlier, op.width);
  op.input = input.buffer;
  op.output = output.buffer;
  op.norm = rig.load(norm);
  if (scale != 1) op.scale = rig.load(std::vector{scale});
  rig.add(op);
  const double error = target.rounding().arithmetic;
  for (const int rows : kFewBatches) {
    const Step step = rig.random_step(rows);
    rig->forward(step);
    const Results given = rig.read(input);
    ASSERT_TRUE(matches(rig.read(output), error, [&](size_t row) {
      Row sums;
      for (int first = 0; first < op.width; first += op.norm_width) {
        for (const Value value : normalize(exact(given[row].subspan(first, op.norm_width)), norm)) {
          const double before = op.accumulate ? earlier[size_t{1} * step.tokens[row] * op.width + sums.size()] : 0;
          sums.push_back((rounded(value * Value{op.factor}, error) + rounded({before}, error)) * Value{scale});
        }
      }
      return sums;
    }));
  }
}

TEST_P(Ops, Add) {
  run_case("plain", [] { check_add(target(), {.width = 75, .norm_width = 75}, std::nullopt); });
  run_case("norm and scale",
           [] { check_add(target(), {.width = 5376, .norm_width = 5376}, random_norm(5376, 1), 0.7F); });
  run_case("norm with no weight, replacing", [] {
    check_add(target(), {.width = 130, .norm_width = 130, .accumulate = false}, PlainNorm{.epsilon = 1e-6F});
  });
  run_case("factor", [] { check_add(target(), {.width = 75, .norm_width = 75, .factor = 0.22F}, std::nullopt); });
  run_case("norm in runs", [] { check_add(target(), {.width = 120, .norm_width = 24}, random_norm(24, 2)); });
}

// With `given_means`, the squares count twice, as if another rank had the same.
void check_norm(const Target& target, std::vector<NormSpan> spans, bool given_means) {
  constexpr int kWidth = 1400;
  Rig rig(target, 130);
  const std::vector<float> table = random_floats(int64_t{Rig::kTokens} * kWidth, 1, 3);
  const Feed values = rig.feed(table, kWidth);
  const PlainNorm norm = random_norm(kWidth, 2);
  for (NormSpan& span : spans) span.norm = *rig.load(std::optional(norm));
  const BufferRef means = given_means ? rig.random_feed(3).buffer : kAbsent;
  if (given_means) rig.add(MeanSquareOp{values.buffer, spans, means});
  rig.add(NormOp{values.buffer, spans, means});
  for (const int rows : kFewBatches) {
    const Step step = rig.random_step(rows);
    rig->forward(step);
    ASSERT_TRUE(matches(rig.read(values), target.rounding().arithmetic, [&](size_t row) {
      Row all = exact(std::span(table).subspan(size_t{kWidth} * step.tokens[row], kWidth));
      for (const NormSpan& span : spans) {
        for (int first = 0; first < span.runs * span.run; first += span.run) {
          const std::span<Value> run(&all[span.first + first], span.run);
          double squares = 0;
          for (const Value value : run) squares += value.mean * value.mean * (given_means ? 2 : 1);
          for (int at = first; Value & value : run) {
            value.mean *= norm.weight[at++] / std::sqrt(squares / span.run + norm.epsilon);
          }
        }
      }
      return all;
    }));
    if (given_means) {
      EXPECT_EQ(rig.read(means, 3)[rows - 1][1], 0);
    }
  }
}

TEST_P(Ops, Norm) {
  run_case("runs",
           [] { check_norm(target(), {{.first = 3, .run = 70, .runs = 5}, {.first = 400, .run = 999}}, false); });
  run_case("given means", [] {
    check_norm(target(),
               {{.run = 1024, .mean_column = 2, .share = 2.0F / 1024}, {.first = 1024, .run = 32, .share = 2.0F / 32}},
               true);
  });
}

void check_modulate(const Target& target, Activation activation) {
  constexpr int kWidth = 75;
  constexpr int kFirstFactor = 150;
  Rig rig(target, 130);
  const std::vector<float> gates = random_floats(int64_t{Rig::kTokens} * kWidth, 1, 5);
  const Feed values = rig.feed(gates, kWidth);
  const Feed factors = rig.random_feed(300, 5);
  rig.add(ModulateOp{values.buffer, kWidth, activation, factors.buffer, kFirstFactor});
  for (const int rows : kFewBatches) {
    const Step step = rig.random_step(rows);
    rig->forward(step);
    const Results given = rig.read(factors);
    ASSERT_TRUE(matches(rig.read(values), target.rounding().operand, [&](size_t row) {
      return activate(activation, exact(std::span(gates).subspan(size_t{kWidth} * step.tokens[row], kWidth)),
                      exact(given[row].subspan(kFirstFactor, kWidth)));
    }));
  }
}

TEST_P(Ops, Modulate) {
  run_case("silu", [] { check_modulate(target(), Activation::silu); });
  run_case("gelu", [] { check_modulate(target(), Activation::gelu_tanh); });
  run_case("relu", [] { check_modulate(target(), Activation::relu); });
}

struct HeadCase {
  MatrixSpec spec;
  float cap = 0;
  std::vector<int> batches = kBatches;
  int64_t checked_rows = 300;
};

// A step may want logits for every row, for some, or for none.
std::vector<int32_t> choose_output_rows(int rows, size_t step) {
  std::vector<int32_t> chosen;
  if (step == 12) return chosen;
  for (int row = 0; row < rows; ++row) {
    if ((rows <= 130 && step < 10) || row % 5 == 2 || row == rows - 1) chosen.push_back(row);
  }
  return chosen;
}

void check_head(const Target& target, const HeadCase& test) {
  const int hidden = test.spec.input_width();
  const auto vocab = static_cast<size_t>(test.spec.output_width());
  Rig rig(target, std::ranges::max(test.batches));
  rig.limits().output_rows = std::min(rig.limits().tokens, 130);
  const LoadedMatrix head = rig.load({{test.spec}}, test.checked_rows)[0];
  const PlainNorm norm = random_norm(hidden, 1);
  const Feed input = rig.random_feed(hidden, 4);
  rig.add(LogitsOp{input.buffer, *rig.load(std::optional(norm)), head.matrix, test.cap, 0, static_cast<int>(vocab)});
  const Rounding rounding = target.rounding();
  Memo reference([&](const Row& row) {
    Row logits = head.plain.multiply(normalize(row, norm), rounding);
    if (test.cap == 0) return logits;
    for (Value& logit : logits) {
      logit = {test.cap * std::tanh(logit.mean / test.cap), logit.variance + std::pow(test.cap * 0x1p-23, 2)};
    }
    return logits;
  });
  for (size_t index = 0; index < test.batches.size(); ++index) {
    SCOPED_TRACE(fmt::format("step {}, of {} rows", index, test.batches[index]));
    Step step = rig.random_step(test.batches[index]);
    step.output_rows = choose_output_rows(test.batches[index], index);
    // A backend may find the best tokens another way when nothing asks for the logits.
    rig->forward(step);
    const std::span<const SampledToken> found = rig.sample({std::vector<SamplingRow>(step.output_rows.size())}).tokens;
    const std::vector<SampledToken> best(found.begin(), found.end());
    rig->forward(step);
    const std::span<const float> all =
        rig.sample({std::vector<SamplingRow>(step.output_rows.size(), {.wants_logits = true})}).logits;
    ASSERT_EQ(best.size(), step.output_rows.size());
    ASSERT_EQ(all.size(), step.output_rows.size() * vocab);
    if (all.empty()) continue;
    const Results logits = {{all.begin(), all.end()}, vocab};
    const Results given = rig.read(input);
    ASSERT_TRUE(
        matches(logits, rounding.arithmetic, [&](size_t row) { return reference(given[step.output_rows[row]]); }));
    for (size_t row = 0; row < best.size(); ++row) {
      const std::span<const float> values = logits[row];
      const auto largest = std::ranges::max_element(values);
      ASSERT_EQ(best[row].token, largest - values.begin()) << "in output row " << row;
    }
  }
}

TEST_P(Ops, Logits) {
  const std::vector<HeadCase> cases = {
      {{kBf16, 1003, 200}},
      {{kBf16, 517, 128}, 1.5F},
      {{kGptq, 700, 256, true, true}},
      {{kInt8, 333, 136}, 30},
      {{kFp8, 64, 64}},
      {{kNvfp4, 130, 96}},
      {{kBf16, 300, 128, false, false, {.input = {64}}}},
      {{kBf16, 100352, target().gpu() ? 2048 : 256}, 30, {1, 3, 17, 1}},
      {{kBf16, 262144, 64}, 0, {1, 2, 1}},
  };
  for (const HeadCase& test : cases) {
    run_case(fmt::format("{}, cap {}", test.spec.name(), test.cap), [&] { check_head(target(), test); });
  }
}

TEST_P(Ops, BestTokenIsTheFirstOfEqualsAndReportsNonFiniteRows) {
  constexpr int kVocab = 40000;
  constexpr int kHidden = 128;
  std::vector<float> weights = random_floats(int64_t{kVocab} * kHidden, 1, 0.01F);
  for (const int64_t token : {77, 78, 1500, 39999}) std::fill_n(&weights[token * kHidden], kHidden, 1.0F);
  Rig rig(target(), 3);
  const Feed input = rig.feed(random_floats(int64_t{Rig::kTokens} * kHidden, 2, 0.1F, 1), kHidden);
  rig.add(LogitsOp{.input = input.buffer, .head = rig.load_table(weights, kHidden), .vocab = kVocab});
  Step step = rig.random_step(3);
  step.output_rows = {0, 1, 2};
  for (const bool poisoned : {true, false, true}) {
    step.tokens[1] = poisoned ? Rig::kPoisonToken : 0;
    rig->forward(step);
    const std::span<const SampledToken> best = rig.sample({std::vector<SamplingRow>(3)}).tokens;
    ASSERT_EQ(best.size(), 3);
    EXPECT_EQ(best[0].token, 77);
    EXPECT_EQ(best[1].token, poisoned ? kNonFiniteLogits : 77);
    EXPECT_EQ(best[2].token, 77);
  }
}

TEST(BindOps, NamesAnOpThatTheBackendLacks) {
  struct {
    int width = 0;
    void run(const AddOp& op) { width += op.width; }
  } runner;
  Program program{.ops = {AddOp{.width = 3}, AddOp{.width = 4}}};
  BoundOps(program, runner, "an abacus").run(Pass::model);
  EXPECT_EQ(runner.width, 7);
  program.draft_ops.emplace_back(MoeOp{});
  EXPECT_TRUE(fails_with([&] { BoundOps(program, runner, "an abacus"); }, {"'mixture of experts'", "an abacus"}));
}

TEST_P(Ops, DescribesItsDevice) {
  const Rig rig(target(), 1);
  const Backend& backend = rig.backend();
  EXPECT_FALSE(backend.name().empty());
  EXPECT_GT(backend.memory().free, 0);
  EXPECT_GE(backend.memory().total, backend.memory().free);
  const Encoding encoding = MatrixSpec{kGptq, 4096, 4096}.encoding(target());
  const auto stored = static_cast<double>(encoding.rows * encoding.bytes_per_row());
  EXPECT_NEAR(static_cast<double>(backend.costs().matrix_bytes(encoding)), stored, 0.05 * stored);
}

}  // namespace
}  // namespace nibble::testing
