#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "backend/rig.h"

namespace nibble::testing {
namespace {

enum class Output : uint8_t { narrow, float32, accumulated };

// A ProjectOp, or a GatedOp if it has an activation.
struct ProductCase {
  std::vector<MatrixSpec> matrices;
  std::optional<Activation> activation;
  bool norm = false;
  bool narrow_input = false;
  Output output = Output::narrow;
  float input_size = 1;

  int input_width() const { return matrices[0].input_width(); }

  int output_width() const {
    int width = 0;
    for (const MatrixSpec& spec : matrices) width += spec.output_width();
    return activation ? matrices[0].output_width() : width;
  }

  std::string name() const {
    constexpr std::array kActivations = {"silu", "gelu_tanh", "swish", "relu", "gelu", "tanh", "plain_gelu_tanh"};
    constexpr std::array kOutputs = {"narrow", "float32", "accumulated"};
    std::string text = activation ? kActivations[static_cast<size_t>(*activation)] : "project";
    for (const MatrixSpec& spec : matrices) text += " [" + spec.name() + "]";
    return fmt::format("{}{}, {} to {}", text, norm ? ", norm" : "", narrow_input ? "narrow" : "float32",
                       kOutputs[static_cast<size_t>(output)]);
  }
};

Row plain_product(const ProductCase& test, const std::vector<LoadedMatrix>& matrices, const Row& input,
                  const Rounding& rounding) {
  std::vector<Row> parts;
  for (const LoadedMatrix& matrix : matrices) parts.push_back(matrix.plain.multiply(input, rounding));
  if (test.activation) return activate(*test.activation, parts.front(), parts.back());
  Row joined;
  for (const Row& part : parts) joined.insert(joined.end(), part.begin(), part.end());
  return joined;
}

void check_steps(const Target& target, const ProductCase& test, const std::vector<int>& batches) {
  const int inputs = test.input_width();
  const int width = test.output_width();
  Rig rig(target, std::ranges::max(batches));
  const std::vector<LoadedMatrix> loaded = rig.load(test.matrices, inputs > 1500 ? 40 : 300);
  std::vector<MatrixRef> matrices;
  for (const LoadedMatrix& matrix : loaded) matrices.push_back(matrix.matrix);
  const auto plain_norm = test.norm ? std::optional(random_norm(inputs, 1)) : std::nullopt;
  const std::optional<Norm> norm = rig.load(plain_norm);
  const Feed input = test.narrow_input ? rig.narrow_feed(inputs) : rig.random_feed(inputs, test.input_size);
  const bool accumulate = test.output == Output::accumulated;
  const std::vector<float> earlier = random_floats(accumulate ? Rig::kTokens * width : 0, 2);
  const Feed output =
      accumulate ? rig.feed(earlier, width) : Feed{rig.buffer(width, test.output != Output::narrow), width};
  if (test.activation) {
    rig.add(GatedOp{input.buffer, norm, matrices.size() == 2 ? matrices[0] : kAbsent, matrices.back(), *test.activation,
                    output.buffer});
  } else {
    rig.add(ProjectOp{input.buffer, norm, matrices, output.buffer, accumulate});
  }

  std::map<std::pair<bool, bool>, Memo> references;
  for (size_t index = 0; index < batches.size(); ++index) {
    Rounding rounding = target.rounding(batches[index]);
    rounding.w8a8 = rig.uses_w8a8(test.matrices[0], batches[index]);
    const auto compute = [&, rounding](const Row& row) {
      return plain_product(test, loaded, normalize(row, plain_norm), rounding);
    };
    Memo& reference = references.try_emplace({rounding.int16, rounding.w8a8}, compute).first->second;
    const Step step = rig.random_step(batches[index]);
    rig->forward(step);
    const Results given = rig.read(input);
    const auto expected = [&](size_t row) {
      Row sums = reference(given[row]);
      for (int col = 0; accumulate && col < width; ++col) sums[col].mean += earlier[step.tokens[row] * width + col];
      return sums;
    };
    ASSERT_TRUE(
        matches(rig.read(output), test.output == Output::narrow ? rounding.storage : rounding.arithmetic, expected))
        << "at step " << index;
  }
}

void check_product(const Target& target, const ProductCase& test, const std::vector<int>& batches = kBatches) {
  run_case(test.name(), [&] { check_steps(target, test, batches); });
}

// The options cycle at different rates, so that each meets many encodings.
void check_every_format(const Target& target, CodeKind codes) {
  constexpr std::array kRows = {70, 1, 131, 64, 17, 200, 48};
  constexpr std::array kInputs = {200, 384, 40, 129, 640, 96, 256, 7, 330, 512, 160};
  size_t index = 0;
  for (const Format& format : all_formats(codes)) {
    for (int repeat = 0; repeat < (code_bits(codes) > 8 ? 8 : 1); ++repeat, ++index) {
      const bool scattered = index % 4 == 3 && format.scales != ScaleKind::none;
      const MatrixSpec spec = {format, kRows[index % 7], kInputs[index % 11], scattered, index % 3 == 1};
      check_product(target, {.matrices = {spec},
                             .norm = index % 13 % 2 == 1,
                             .narrow_input = index % 13 % 4 == 2,
                             .output = static_cast<Output>(index / 3 % 3)});
    }
  }
}

TEST_P(Ops, ProjectInt4) { check_every_format(target(), CodeKind::int4); }
TEST_P(Ops, ProjectInt8) { check_every_format(target(), CodeKind::int8); }
TEST_P(Ops, ProjectFp4) { check_every_format(target(), CodeKind::fp4); }
TEST_P(Ops, ProjectTable4) { check_every_format(target(), CodeKind::table4); }
TEST_P(Ops, ProjectFp8) { check_every_format(target(), CodeKind::fp8); }

TEST_P(Ops, ProjectDense) {
  for (const CodeKind codes : {CodeKind::bf16, CodeKind::f16, CodeKind::f32}) check_every_format(target(), codes);
}

// Too wide for a GPU to stage several rows of.
TEST_P(Ops, ProjectWideDense) {
  check_product(target(),
                {.matrices = {{kBf16, 83, 15001, false, true}}, .narrow_input = true, .output = Output::accumulated},
                {8, 5, 7});
}

TEST_P(Ops, ProjectSiblings) {
  check_product(target(), {.matrices = {{kGptq, 256, 384}, {kGptq, 64, 384}, {kGptq, 64, 384}}, .norm = true});
  check_product(target(),
                {.matrices = {{kGptq, 96, 256, true}, {kGptq, 40, 256, true}, {kGptq, 40, 256}}, .norm = true});
  check_product(target(),
                {.matrices = {{kBf16, 90, 200, false, true}, {kBf16, 30, 200}, {kBf16, 30, 200}, {kBf16, 3, 200}}});
  check_product(target(),
                {.matrices = {{kAwq, 67, 136, true}, {kInt8, 33, 136, false, true}, {kMxfp4, 5, 136}, {kBf16, 6, 136}},
                 .norm = true});
  check_product(target(), {.matrices = {{kGptq, 64, 128}, {kInt8, 64, 128}, {kFp8, 64, 128}, {kNf4, 64, 128}},
                           .output = Output::float32});
}

TEST_P(Ops, Gated) {
  const std::vector<std::pair<Format, Format>> pairs = {{kGptq, kGptq}, {kBf16, kBf16},   {kMxfp4, kMxfp4},
                                                        {kInt8, kAwq},  {kNvfp4, kNvfp4}, {kBf16, kGptq},
                                                        {kFp8, kFp8},   {kInt8, kInt8},   {kNf4, kFp8}};
  for (size_t index = 0; index < pairs.size(); ++index) {
    const auto& [gate, up] = pairs[index];
    const int64_t rows = index % 2 == 0 ? 192 : 75;
    // Inputs that are not normalized are large enough to reach the swish's limits.
    check_product(target(),
                  {.matrices = {{gate, rows, 264, index == 3, index % 4 == 2}, {up, rows, 264, index >= 7, index >= 6}},
                   .activation = static_cast<Activation>(index % 3),
                   .norm = index % 2 == 1,
                   .input_size = 5});
  }
}

TEST_P(Ops, Ungated) {
  constexpr Format kFloat32 = {CodeKind::f32};
  for (const Activation activation : {Activation::gelu, Activation::tanh, Activation::plain_gelu_tanh}) {
    check_product(target(),
                  {.matrices = {{kFloat32, 1536, 384, false, true}}, .activation = activation, .input_size = 3});
    check_product(target(), {.matrices = {{kGptq, 75, 264}}, .activation = activation, .input_size = 20});
  }
}

TEST_P(Ops, ProjectW8A8) {
  if (!target().gpu()) GTEST_SKIP() << "only a GPU has 8-bit tensor cores";
  for (const Format& format : {kFp8, kFp8Blocks, Format{CodeKind::int8, ScaleKind::bf16}}) {
    const auto spec = [&](int64_t rows, int64_t inputs, bool scattered = false, bool bias = false) {
      return MatrixSpec{format, rows, inputs, scattered, bias, {}, true};
    };
    const std::vector batches = {600, 1, 64, 130, 513};
    check_product(target(), {.matrices = {spec(1531, 1300, false, true), spec(17, 1300)}, .norm = true}, batches);
    check_product(target(), {.matrices = {spec(2070, 640, true)}, .output = Output::float32, .input_size = 1e4F},
                  batches);
    check_product(target(),
                  {.matrices = {spec(4075, 264), spec(4075, 264)}, .activation = Activation::silu, .norm = true},
                  batches);
    check_product(target(), {.matrices = {spec(4096, 14336)}, .narrow_input = true, .output = Output::accumulated},
                  {64, 1100});
    check_product(target(), {.matrices = {spec(512, 17000)}, .norm = true}, {65, 130});
  }
}

// These have a few more tiles than a GPU has multiprocessors, which then share some of them.
TEST_P(Ops, ProjectUnevenWaves) {
  if (!target().gpu()) GTEST_SKIP() << "only a GPU works in waves";
  const std::vector batches = {1100, 520, 1650, 279, 1100};
  check_product(target(), {.matrices = {{kGptq, 4000, 1800, false, true}}, .output = Output::accumulated}, batches);
  check_product(target(), {.matrices = {{kAwq, 5000, 1300}, {kAwq, 1100, 1300}, {kAwq, 1100, 1300}}, .norm = true},
                batches);
  check_product(target(), {.matrices = {{kNf4, 3700, 2000}, {kNf4, 3700, 2000}}, .activation = Activation::silu},
                batches);
}

Rotation random_rotation(int size, int64_t before = 0, int64_t after = 0) {
  const float deviation = 1 / std::sqrt(static_cast<float>(size));
  const auto matrix = std::make_shared<std::vector<float>>(random_floats(int64_t{size} * size, size, deviation));
  return {size, matrix, before, after};
}

TEST_P(Ops, Transforms) {
  const std::vector<float> factors = random_floats(192, 5, 0.5F, 1);
  const std::vector<Transforms> all = {{.input_factors = factors},
                                       {.input = {64}},
                                       {.output = {32}},
                                       {.input = random_rotation(48), .output = random_rotation(24)},
                                       {factors, {16}, random_rotation(96)}};
  for (size_t index = 0; index < all.size(); ++index) {
    const MatrixSpec spec = {index % 2 == 0 ? kAwq : kBf16, 96, 192, index == 4, true, all[index]};
    const MatrixSpec other = {kGptq, 96, 192, false, false, all[(index + 1) % all.size()]};
    check_product(target(), {.matrices = {spec}, .narrow_input = true, .output = Output::accumulated});
    check_product(target(), {.matrices = {spec, {kAwq, 20, 192}, other, spec}, .norm = true});
    check_product(target(), {.matrices = {spec, other}, .activation = Activation::silu, .norm = true});
  }
}

TEST_P(Ops, TransformsCutBetweenRanks) {
  const MatrixSpec cut_input = {kGptq, 70, 256, false, false, {.input = {128, nullptr, 32, 64}}};
  const MatrixSpec cut_output = {kGptq, 96, 200, false, true, {.output = random_rotation(48, 16, 8)}};
  check_product(target(), {.matrices = {cut_input}, .narrow_input = true, .output = Output::accumulated});
  check_product(target(), {.matrices = {cut_output, {kInt8, 30, 200}, cut_output}, .norm = true});
  check_product(target(), {.matrices = {cut_output, cut_output}, .activation = Activation::gelu_tanh, .norm = true});
}

// A GPU stages an input once for the products that share it, until its norm or its values change.
TEST_P(Ops, ProductsOfOneInput) {
  constexpr int kWidth = 200;
  const std::vector batches = {20, 20, 70};
  Rig rig(target(), std::ranges::max(batches));
  const std::vector<LoadedMatrix> loaded = rig.load(std::array{MatrixSpec{kGptq, kWidth, kWidth}});
  const std::array plain_norms = {random_norm(kWidth, 1), random_norm(kWidth, 2)};
  const std::array norms = {rig.load(plain_norms[0]), rig.load(plain_norms[1])};
  const std::vector<float> values = random_floats(int64_t{Rig::kTokens} * kWidth, 3);
  const Feed before = rig.feed(values, kWidth);
  const Feed input = rig.feed(values, kWidth);
  const Feed narrow = rig.narrow_feed(kWidth);
  const std::array which_norm = {0, 0, 1, 1};
  std::vector<Feed> outputs;
  while (outputs.size() < which_norm.size()) outputs.push_back({rig.buffer(kWidth, true), kWidth});
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (index == 3) rig.add(ProjectOp{narrow.buffer, std::nullopt, {loaded[0].matrix}, input.buffer, true});
    rig.add(ProjectOp{input.buffer, norms[which_norm[index]], {loaded[0].matrix}, outputs[index].buffer});
  }
  for (const int rows : batches) {
    const Rounding rounding = target().rounding(rows);
    rig->forward(rig.random_step(rows));
    for (size_t index = 0; index < outputs.size(); ++index) {
      const Results given = rig.read(index == 3 ? input : before);
      Memo product([&](const Row& row) {
        return loaded[0].plain.multiply(normalize(row, plain_norms[which_norm[index]]), rounding);
      });
      EXPECT_TRUE(
          matches(rig.read(outputs[index]), rounding.arithmetic, [&](size_t row) { return product(given[row]); }))
          << "product " << index << " of " << rows << " rows";
    }
  }
}

// Each product takes the result of the one before, as from attention to the next layer's, and a GPU makes one kernel
// of them. Those that close a block add to a residual stream, through a norm if `norms_outputs`.
void check_chain(const Target& target, const Format& format, int hidden, int width, bool norms_outputs,
                 bool scattered = false) {
  const std::vector batches = {1, 1, 1, 2, 5, 8, 3, 5, 1};
  Rig rig(target, std::ranges::max(batches));
  const MatrixSpec up = {format, width, hidden};
  const std::vector<MatrixSpec> specs = {
      {format, hidden, width, false, true}, up, up, {format, hidden, width, scattered}, {format, width + 7, hidden}};
  const std::vector<LoadedMatrix> loaded = rig.load(specs, 40);
  const std::array<std::vector<LoadedMatrix>, 4> links = {
      {{loaded[0]}, {loaded[1], loaded[2]}, {loaded[3]}, {loaded[4]}}};
  const PlainNorm plain_norm = random_norm(hidden, 1);
  const std::optional<Norm> norm = rig.load(plain_norm);
  const std::vector<float> earlier = random_floats(int64_t{Rig::kTokens} * hidden, 2);
  const std::array inputs = {rig.narrow_feed(width), rig.feed(earlier, hidden), Feed{rig.buffer(width, false), width},
                             rig.feed(earlier, hidden)};
  std::array outputs = {inputs[1], inputs[2], inputs[3], Feed{rig.buffer(width + 7, false), width + 7}};
  const auto close = [&](size_t link) {
    if (norms_outputs) outputs[link] = {rig.buffer(hidden, true), hidden};
    rig.add(
        ProjectOp{inputs[link].buffer, std::nullopt, {links[link][0].matrix}, outputs[link].buffer, !norms_outputs});
    if (norms_outputs) rig.add(AddOp{outputs[link].buffer, hidden, norm, hidden, inputs[link + 1].buffer, true});
  };
  close(0);
  rig.add(GatedOp{inputs[1].buffer, norm, loaded[1].matrix, loaded[2].matrix, Activation::silu, outputs[1].buffer});
  close(2);
  rig.add(ProjectOp{inputs[3].buffer, norm, {loaded[4].matrix}, outputs[3].buffer});

  for (const int rows : batches) {
    const Step step = rig.random_step(rows);
    const Rounding rounding = target.rounding(rows);
    const auto added = [&](Row sums, size_t row) {
      for (int col = 0; col < hidden; ++col) sums[col].mean += earlier[step.tokens[row] * hidden + col];
      return sums;
    };
    rig->forward(step);
    for (size_t link = 0; link < links.size(); ++link) {
      SCOPED_TRACE(fmt::format("link {} of {} rows", link, rows));
      const bool closes = link % 2 == 0;
      const ProductCase test{.activation = link == 1 ? std::optional(Activation::silu) : std::nullopt};
      const Results given = rig.read(inputs[link]);
      const Results results = rig.read(outputs[link]);
      Memo product([&](const Row& row) {
        return plain_product(test, links[link], closes ? row : normalize(row, plain_norm), rounding);
      });
      ASSERT_TRUE(matches(results, closes ? rounding.arithmetic : rounding.storage, [&](size_t row) {
        return closes && !norms_outputs ? added(product(given[row]), row) : product(given[row]);
      }));
      if (!closes || !norms_outputs) continue;
      ASSERT_TRUE(matches(rig.read(inputs[link + 1]), rounding.arithmetic, [&](size_t row) {
        Row sums = normalize(exact(results[row]), plain_norm);
        for (int col = 0; Value & sum : sums) {
          sum = rounded(sum, rounding.arithmetic) +
                rounded({earlier[step.tokens[row] * hidden + col++]}, rounding.arithmetic);
        }
        return sums;
      }));
    }
  }
}

TEST_P(Ops, ProductsInAChain) {
  if (!target().gpu()) GTEST_SKIP() << "only a GPU joins products";
  run_case("int4", [] { check_chain(target(), kGptq, 4096, 6144, false); });
  run_case("norms", [] { check_chain(target(), kGptq, 6656, 3072, true); });
  run_case("awkward", [] { check_chain(target(), kAwq, 1750, 12010, false, true); });
  run_case("fp8", [] { check_chain(target(), kFp8, 2300, 5100, true); });
  run_case("bf16", [] { check_chain(target(), kBf16, 1024, 8192, false); });
}

struct Layer {
  Format format;
  int64_t hidden = 0;
  std::vector<int64_t> projections;  // q first
  int64_t width = 0;
  Activation activation = Activation::silu;
};

void check_layer(const Target& target, const Layer& layer) {
  // A CPU's kernels have no regime past a tile of tokens, and large batches take it long.
  const std::vector<int> batches = target.gpu() ? kBatches : std::vector{1, 9};
  ProductCase attention = {.norm = true};
  for (const int64_t rows : layer.projections) attention.matrices.push_back({layer.format, rows, layer.hidden});
  const MatrixSpec up = {layer.format, layer.width, layer.hidden};
  check_product(target, attention, batches);
  check_product(target, {.matrices = {up, up}, .activation = layer.activation, .norm = true}, batches);
  for (const int64_t inputs : {layer.projections[0], layer.width}) {
    check_product(
        target,
        {.matrices = {{layer.format, layer.hidden, inputs}}, .narrow_input = true, .output = Output::accumulated},
        batches);
  }
}

TEST_P(Ops, ProductsOfLlama8B) { check_layer(target(), {kGptq, 4096, {4096, 1024, 1024}, 14336}); }
TEST_P(Ops, ProductsOfLaguna) { check_layer(target(), {kBf16, 2048, {6144, 1024, 1024, 48}, 512}); }
TEST_P(Ops, ProductsOfScout) { check_layer(target(), {kMxfp4, 5120, {5120, 1024, 1024}, 8192}); }

TEST_P(Ops, ProductsOfGlmFlash) {
  const std::vector batches = {1, 2, 1, 1};
  check_product(target(),
                {.matrices = {{kBf16, 768, 2048}, {kBf16, 576, 2048}}, .norm = true, .output = Output::float32},
                batches);
  check_product(target(), {.matrices = {{kInt4, 5120, 768}}, .norm = true}, batches);
  check_product(target(), {.matrices = {{kInt4, 2048, 5120}}, .narrow_input = true, .output = Output::accumulated},
                batches);
}

TEST_P(Ops, ProductsOfGemma4) {
  check_layer(target(), {kGptq, 5376, {16384, 2048}, 21504, Activation::gelu_tanh});
  if (target().gpu()) {  // an image's tokens
    const MatrixSpec up = {kGptq, 21504, 5376};
    check_product(target(), {.matrices = {up, up}, .activation = Activation::gelu_tanh, .norm = true}, {279, 80});
  }
  check_layer(target(), {kNvfp4, 2816, {4096, 2048, 2048}, 2112, Activation::gelu_tanh});
}

}  // namespace
}  // namespace nibble::testing
