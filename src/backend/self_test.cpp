#include "backend/self_test.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "plan/program/cache_layout.h"
#include "quant/sources/random_source.h"

namespace nibble {
namespace {

constexpr int kWidth = 512;
constexpr int kTokens = 64;
constexpr int kMaxRows = 150;

using Rows = std::vector<std::vector<float>>;

constexpr Encoding kBf16 = {};
constexpr Encoding kInt4 = {CodeKind::int4, ScaleKind::f16, false, 128};
constexpr Encoding kMxfp4 = {CodeKind::fp4, ScaleKind::e8m0, false, 32};

// Builds a program, which is the same on every backend, and runs one sequence through it.
class Trial {
 public:
  explicit Trial(Backend& backend) : backend_(backend) {}

  Program& program() { return program_; }
  void add(Op op) { program_.ops.push_back(std::move(op)); }

  // `inputs` suits the column multiple of every backend.
  MatrixRef matrix(Encoding encoding, int64_t rows, int64_t inputs = kWidth, const Transforms* transforms = nullptr) {
    encoding.rows = rows;
    encoding.inputs = inputs;
    encoding.cols = round_up(inputs, backend_.costs().column_multiple());
    const MatrixLoad load{
        sources_.emplace_back(std::make_unique<RandomSource>(encoding, ++seed_)).get(), {}, transforms};
    matrices_.push_back(backend_.load_matrices({&load, 1}).front());
    program_.matrices.push_back({encoding, transforms != nullptr});
    return static_cast<MatrixRef>(matrices_.size()) - 1;
  }

  VectorRef vector(int64_t count, float low, float high) {
    for (float& value : program_.vectors.emplace_back(ProgramVector{std::vector<float>(count)}).values) {
      value = low + (high - low) * static_cast<float>(mix_bits(++seed_) >> 40) * 0x1p-24F;
    }
    return static_cast<VectorRef>(program_.vectors.size()) - 1;
  }

  Norm norm(int width) { return {vector(width, 0.5F, 1.5F), 1e-5F}; }

  BufferRef buffer(int width, bool float32 = true) {
    program_.buffers.push_back({width, float32});
    return static_cast<BufferRef>(program_.buffers.size()) - 1;
  }

  // Rows of values near 1 in size, which depend on the token.
  BufferRef input(int width = kWidth, const Encoding& table = {CodeKind::f32}) {
    const BufferRef rows = buffer(width);
    add(EmbedOp{matrix(table, kTokens, width), 0, 2 * std::sqrt(static_cast<float>(width)), rows});
    return rows;
  }

  // Likewise, in a buffer that may be narrower. FP4 shows up a device that flushes subnormal halves.
  BufferRef projected(int width) {
    const BufferRef rows = buffer(width, false);
    add(ProjectOp{input(kWidth, kMxfp4), std::nullopt, {matrix(kInt4, width)}, rows});
    return rows;
  }

  // The sequence advances by each of `steps`. Without an `output`, the results are those of sampling.
  Rows run(BufferRef output, std::span<const int> steps) {
    const int length = std::accumulate(steps.begin(), steps.end(), 0);
    const auto cache_pages = static_cast<int>(ceil_div(length, kPageTokens));
    CacheLayout layout = lay_out_caches(program_.caches, backend_.costs());
    PoolShape pool = layout.place(program_.caches, backend_.costs(), 1, program_.state);
    layout.state_pages = pool.pages_for(program_.state);
    std::vector<int32_t> pages(pool.pages = layout.state_pages != 0 ? layout.state_pages : cache_pages);
    std::iota(pages.rbegin(), pages.rend(), 0);
    if (layout.tables() != 0) backend_.allocate_pool(pool);
    const std::unique_ptr<Executable> executable = backend_.compile(
        program_, matrices_, {kMaxRows, 1, 1, length, layout.tables(), int64_t{layout.tables()} * pool.pages});

    Rows results;
    for (int position = 0; const int rows : steps) {
      std::vector<int32_t> tokens(rows);
      for (int32_t& token : tokens) token = static_cast<int32_t>(mix_bits(++seed_) % kTokens);
      Step step{.output_rows = {rows - 1}};
      step.add_sequence(tokens, std::exchange(position, position + rows));
      for (int table = 0; table < layout.tables(); ++table) step.add_table(0, pages);
      executable->forward(step);
      if (output == kAbsent) {
        results.push_back(sample(*executable));
        continue;
      }
      const int width = program_.buffers[output].width;
      const std::vector<float> values = executable->read(output, width);
      for (auto row = values.begin(); row != values.end(); row += width) results.emplace_back(row, row + width);
    }
    return results;
  }

 private:
  // The edit decides the draw, which rounding could otherwise change.
  static std::vector<float> sample(Executable& executable) {
    executable.sample({{{.temperature = 0.8F, .top_p = 0.9F, .top_k = 40, .edits = 1, .logprobs = 5}}, {{77, 50}}});
    const StepOutput output = executable.output();
    std::vector<float> values(output.pooled.begin(), output.pooled.end());
    for (const SampledToken& token : output.tokens) values.push_back(token.logprob);
    for (const TopLogprob& top : output.top_logprobs) values.push_back(top.logprob);
    return values;
  }

  Backend& backend_;
  uint64_t seed_ = 0;
  Program program_;
  std::vector<std::unique_ptr<MatrixSource>> sources_;
  std::vector<const Matrix*> matrices_;
};

// Each adds ops, and gives the buffer to compare.
BufferRef product(Trial& trial, const Encoding& encoding, const Transforms* transforms = nullptr) {
  const ProjectOp op{
      trial.input(), trial.norm(kWidth), {trial.matrix(encoding, 192, kWidth, transforms)}, trial.buffer(192)};
  trial.add(op);
  return op.output;
}

BufferRef gated_product(Trial& trial) {
  const GatedOp op{trial.input(),    trial.norm(kWidth),      trial.matrix(kInt4, 200), trial.matrix(kInt4, 200),
                   Activation::silu, trial.buffer(200, false)};
  trial.add(op);
  return op.output;
}

BufferRef attention(Trial& trial, int head_dim, Mask mask = {}, bool fp8 = false) {
  const AttentionMath math{
      8, 2, head_dim, 1 / std::sqrt(static_cast<float>(head_dim)), mask, {head_dim / 2, false, head_dim / 2}};
  trial.program().caches = {{.kv_heads = 2, .head_dim = head_dim, .mask = mask, .fp8 = fp8}};
  // A value that rounds to another FP8 number would count as an error, so those are exact until then.
  const AttentionOp op{.projected = fp8 ? trial.input(math.projected_width()) : trial.projected(math.projected_width()),
                       .math = math,
                       .q_norm = trial.norm(head_dim),
                       .frequencies = trial.vector(head_dim / 2, 0, fp8 ? 0 : 1),
                       .cache = 0,
                       .output = trial.buffer(math.output_width(), false)};
  trial.add(op);
  return op.output;
}

BufferRef latent_attention(Trial& trial) {
  const LatentMath math{4, 256, 128, 64, 128, 0.07F, {32, true}};
  trial.program().caches = {{.kv_heads = 1, .head_dim = math.cached_dim(), .latent_rank = math.rank}};
  const LatentAttentionOp op{.queries = trial.projected(math.heads * math.query_dim()),
                             .latents = trial.input(384),
                             .math = math,
                             .norm = trial.norm(math.rank),
                             .frequencies = trial.vector(math.rotary.pairs, 0, 1),
                             .key_ups = std::vector(math.heads, trial.matrix(kBf16, math.rank, math.free_dim)),
                             .value_ups = std::vector(math.heads, trial.matrix(kBf16, math.value_dim, math.rank)),
                             .cache = 0,
                             .output = trial.buffer(math.heads * math.value_dim, false)};
  trial.add(op);
  return op.output;
}

BufferRef recurrent(Trial& trial, Recurrence kind) {
  const RecurrentMath math{kind, 2, 4, 128, 64, 4};
  const StateLayout layout(math);
  trial.program().state = {layout.blocks(), layout.block_floats() * int{sizeof(float)}};
  const RecurrentOp op{.projected = trial.projected(math.projected_width()),
                       .gates = trial.input(128),
                       .math = math,
                       .filters = trial.vector(int64_t{math.taps} * math.channels(), -1, 1),
                       .log_rates = trial.vector(math.value_heads, -4, 0),
                       .step_bias = trial.vector(math.value_heads, -1, 1),
                       .skips = math.delta() ? kAbsent : trial.vector(math.value_heads, 0, 1),
                       .norm = math.delta() ? std::optional(trial.norm(math.value_dim)) : std::nullopt,
                       .output = trial.buffer(math.value_width(), false)};
  trial.add(op);
  return op.output;
}

BufferRef experts(Trial& trial) {
  MoeOp op{.input = trial.input(),
           .width = kWidth,
           .norm = trial.norm(kWidth),
           .router_logits = trial.input(128),
           .router = {.experts = 8, .top_k = 2, .renormalize = true},
           .output = trial.buffer(kWidth)};
  while (std::ssize(op.experts) < op.router.experts) {
    op.experts.emplace_back(
        Expert{trial.matrix(kInt4, 128), trial.matrix(kInt4, 128), trial.matrix(kInt4, kWidth, 128)});
  }
  trial.add(op);
  return op.output;
}

BufferRef norms(Trial& trial) {
  const BufferRef values = trial.input();
  trial.add(AddOp{trial.input(), kWidth, trial.norm(kWidth), kWidth, values});
  trial.add(ModulateOp{values, kWidth, Activation::gelu_tanh, trial.input()});
  trial.add(LayerNormOp{values, kWidth, trial.norm(kWidth), trial.vector(kWidth, -1, 1)});
  return values;
}

BufferRef logits(Trial& trial) {
  trial.add(LogitsOp{trial.input(), trial.norm(kWidth), trial.matrix(kBf16, 3000), 30, 0, 3000});
  return kAbsent;
}

BufferRef pooling(Trial& trial) {
  trial.add(PoolOp{trial.input(), kWidth, Pooling::mean});
  return kAbsent;
}

struct Case {
  std::string name;
  std::function<BufferRef(Trial&)> build;
  std::vector<int> steps = {kMaxRows, 1};
};

std::vector<Case> all_cases() {
  static const Transforms kRotated{.input = {64}, .output = {32}};
  std::vector<Case> cases;
  for (const Encoding& encoding : {kInt4,
                                   {CodeKind::int4, ScaleKind::bf16, true, 32},
                                   {CodeKind::int8, ScaleKind::f32, true},
                                   kMxfp4,
                                   {CodeKind::fp4, ScaleKind::e4m3, false, 16},
                                   {CodeKind::table4, ScaleKind::f32, false, 64},
                                   {CodeKind::fp8, ScaleKind::f32},
                                   kBf16,
                                   {CodeKind::f16},
                                   {CodeKind::f32}}) {
    cases.push_back({"product, " + describe(encoding), [=](Trial& trial) { return product(trial, encoding); }});
  }
  const auto attend = [](int head_dim, Mask mask, bool fp8) {
    return [=](Trial& trial) { return attention(trial, head_dim, mask, fp8); };
  };
  cases.insert(cases.end(), {{"product, rotated", [](Trial& trial) { return product(trial, kInt4, &kRotated); }},
                             {"gated product, each tiling", gated_product, {1, 2, 4, 9, 30, 60, kMaxRows}},
                             {"attention, heads of 128", attend(128, {}, false), {kMaxRows, 1, 5, 30}},
                             {"attention, sliding, of 256", attend(256, {MaskKind::sliding, 70}, false)},
                             {"attention, heads of 512", attend(512, {}, false), {70, 1}},
                             {"attention, FP8 cache", attend(64, {}, true)},
                             {"latent attention", latent_attention},
                             {"delta net", [](Trial& trial) { return recurrent(trial, Recurrence::delta_rule); }},
                             {"Mamba-2", [](Trial& trial) { return recurrent(trial, Recurrence::mamba2); }},
                             {"experts", experts, {1, 30, kMaxRows}},
                             {"norms", norms},
                             {"logits and sampling", logits},
                             {"pooling", pooling}});
  return cases;
}

Rows run_case(const Case& test, DeviceKind device, int gpu, Precision precision) {
  ThreadPool pool(1);
  const std::unique_ptr<Backend> backend = open_backend(device, {.precision = precision, .pool = &pool, .gpu = gpu});
  Trial trial(*backend);
  return trial.run(test.build(trial), test.steps);
}

// It is infinite if a value is not finite.
double worst_error(const Rows& found, const Rows& expected) {
  double worst = 0;
  for (size_t row = 0; row < expected.size(); ++row) {
    double errors = 0;
    double squares = 0;
    for (size_t col = 0; col < expected[row].size(); ++col) {
      errors += std::pow(found.at(row).at(col) - expected[row][col], 2);
      squares += std::pow(expected[row][col], 2);
    }
    worst = std::isfinite(errors) ? std::max(worst, std::sqrt(errors / squares)) : HUGE_VAL;
  }
  return worst;
}

}  // namespace

void run_self_test(DeviceKind device, int gpu, FunctionRef<void(const SelfTestResult&)> report) {
  for (const Case& test : all_cases()) {
    const Rows expected = run_case(test, DeviceKind::cpu, 0, Precision::float32);
    for (const Precision precision : {Precision::float32, Precision::fast}) {
      SelfTestResult result{test.name, precision};
      try {
        result.error = worst_error(run_case(test, device, gpu, precision), expected);
      } catch (const Error& error) {
        result.failure = error.what();
      }
      report(result);
    }
  }
}

void run_short_self_test(DeviceKind device, int gpu, Precision precision) {
  const Case test{"a product and attention", [](Trial& trial) { return attention(trial, 64); }, {70, 1}};
  const Rows expected = run_case(test, DeviceKind::cpu, 0, Precision::float32);
  const SelfTestResult result{test.name, precision, worst_error(run_case(test, device, gpu, precision), expected)};
  if (result.passed()) return;
  fail(
      "GPU {} gives wrong answers: {} are off by {:.2g} of their size, where {} is allowed. Update its driver or use "
      "--device cpu, and report what `nibble check --self-test` prints",
      gpu, result.name, result.error, result.limit());
}

}  // namespace nibble
