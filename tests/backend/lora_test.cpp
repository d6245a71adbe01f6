#include <algorithm>
#include <cmath>
#include <cstring>

#include "backend/rig.h"

namespace nibble::testing {
namespace {

constexpr int kSlots = 3;
constexpr int kLoraTokens = 5;
const std::vector<int> kLoraBatches = {1, 1, 1, 2, 7, 17, 7, 64, 130, 1, 7, 64, 3};

struct AdaptedSpec {
  MatrixSpec base;
  int rank = 0;
};

struct Expected {
  Feed output;
  double error = 0;  // of storing it
  std::function<Row(int32_t token, size_t row, int slot, int rows)> row;
};

// Random adapters in every slot of a rig, and what they should give.
class Adapters {
 public:
  explicit Adapters(Rig& rig) : rig_(rig) {}

  MatrixRef load(const AdaptedSpec& spec, int64_t checked_rows) {
    const LoadedMatrix loaded = rig_.load({{spec.base}}, checked_rows).front();
    sizes_.resize(loaded.matrix + 1);
    sizes_.back() = {spec.rank, spec.base.input_width(), spec.base.output_width()};
    plain_.emplace(loaded.matrix, loaded.plain);
    return loaded.matrix;
  }

  // Once the program is whole.
  void reserve() {
    sizes_.resize(rig_.program().matrices.size());
    layout_ = {rig_.program(), sizes_, kSlots, rig_.backend().costs().decoded_codes()};
    rig_->reserve_adapters(layout_);
    for (int slot = 0; slot < kSlots; ++slot) refill(slot);
  }

  void refill(int slot) {
    std::vector<float>& values = values_[slot];
    values.assign(layout_.slot_bytes / layout_.element_bytes(), 0);
    const auto fill = [&](int64_t offset, int64_t stride, int rank, int width, int terms) {
      for (int k = 0; k < rank; ++k) {
        std::ranges::transform(random_floats(width, ++seed_, 1 / std::sqrt(static_cast<float>(terms))),
                               &values[offset + k * stride], [](float x) { return bf16_to_float(float_to_bf16(x)); });
      }
    };
    for (const LoraFactors& own : layout_.factors) {
      fill(own.a_offset, own.a_stride(), own.rank, own.inputs, own.inputs);
      fill(own.b_offset(), own.b_stride(), own.rank, own.outputs, own.rank);
    }
    std::vector<uint16_t> narrow(values.size());
    std::ranges::transform(values, narrow.begin(), float_to_bf16);
    rig_->load_adapter(
        slot, layout_.codes == CodeKind::bf16 ? std::as_bytes(std::span(narrow)) : std::as_bytes(std::span(values)));
  }

  Row multiply(MatrixRef matrix, int slot, const Row& input, const Rounding& rounding) const {
    Row results = plain_.at(matrix).multiply(input, rounding);
    const LoraFactors& own = layout_.factors[matrix];
    for (Value& result : results) result = rounded(result, rounding.storage);
    for (int k = 0; k < own.rank && slot != kAbsent; ++k) {
      const float* a = &values_[slot][own.a_offset + k * own.a_stride()];
      const float* b = &values_[slot][own.b_offset() + k * own.b_stride()];
      const double error = std::hypot(rounding.operand, 0x1p-24 * std::sqrt(own.inputs));
      Value low;
      for (int col = 0; col < own.inputs; ++col) low = low + rounded(input[col], error) * Value{a[col]};
      low = rounded(low, rounding.operand);
      for (int col = 0; col < own.outputs; ++col) results[col] = results[col] + low * Value{b[col]};
    }
    return results;
  }

  // Runs steps that mix the slots and the base, and some of the base alone. Halfway, a slot takes another adapter.
  void check(const std::vector<int>& batches, const std::vector<Expected>& all) {
    reserve();
    for (size_t index = 0; index < batches.size(); ++index) {
      if (index == batches.size() / 2) refill(1);
      Step step = rig_.random_step(batches[index]);
      for (int32_t& token : step.tokens) token %= kLoraTokens;
      for (StepSequence& sequence : step.sequences) {
        const auto drawn = static_cast<int>(mix_bits(++seed_) % (kSlots + 1)) - 1;
        sequence.adapter = index % 7 == 6            ? kAbsent
                           : sequence.first_row == 0 ? static_cast<int>(index % kSlots)
                                                     : drawn;
      }
      rig_->forward(step);
      std::vector<int32_t> slots = step.adapter_of_rows();
      slots.resize(step.tokens.size(), kAbsent);
      for (const Expected& one : all) {
        std::map<std::pair<int32_t, int>, Row> known;
        const auto expected = [&](size_t row) {
          Row& wanted = known[{step.tokens[row], slots[row]}];
          if (wanted.empty()) wanted = one.row(step.tokens[row], row, slots[row], batches[index]);
          return wanted;
        };
        ASSERT_TRUE(matches(rig_.read(one.output), one.error, expected))
            << "at step " << index << ", output " << &one - all.data();
      }
    }
  }

 private:
  Rig& rig_;
  std::vector<LoraFactors> sizes_;
  std::map<MatrixRef, PlainMatrix> plain_;
  AdapterLayout layout_;
  std::array<std::vector<float>, kSlots> values_;
  uint64_t seed_ = 100;
};

struct LoraCase {
  std::vector<AdaptedSpec> matrices;
  std::optional<Activation> activation;
  bool norm = false;        // or else the input is narrow
  bool accumulate = false;  // or else the output is
  std::vector<int> batches = kLoraBatches;
};

// Adds the op. `earlier` is what its output holds, if it accumulates.
Expected add_product(const Target& target, Rig& rig, Adapters& adapters, const LoraCase& test, const Feed& input,
                     const Feed& output, const std::vector<float>& earlier) {
  std::vector<MatrixRef> matrices;
  for (const AdaptedSpec& spec : test.matrices) matrices.push_back(adapters.load(spec, input.width > 1500 ? 40 : 300));
  const auto norm = test.norm ? std::optional(random_norm(input.width, 1)) : std::nullopt;
  if (test.activation) {
    rig.add(GatedOp{input.buffer, rig.load(norm), matrices.size() == 2 ? matrices[0] : kAbsent, matrices.back(),
                    *test.activation, output.buffer});
  } else {
    rig.add(ProjectOp{input.buffer, rig.load(norm), matrices, output.buffer, test.accumulate});
  }

  const auto expected = [=, &rig, &adapters](int32_t token, size_t row, int slot, int rows) {
    const Rounding rounding = target.rounding(rows);
    const Row given = normalize(exact(rig.read(input)[row]), norm);
    std::vector<Row> parts;
    Row joined;
    for (const MatrixRef matrix : matrices) {
      const Row& part = parts.emplace_back(adapters.multiply(matrix, slot, given, rounding));
      joined.insert(joined.end(), part.begin(), part.end());
    }
    for (int col = 0; test.accumulate && col < output.width; ++col) {
      joined[col] = joined[col] + rounded({earlier[token * output.width + col]}, rounding.arithmetic);
    }
    if (!test.activation) return joined;
    // Without a gate, the values are stored once more, and both factors have the same error.
    for (Value& value : parts.back()) {
      if (parts.size() == 1) value = {value.mean, 2 * rounded(value, rounding.storage).variance};
    }
    return activate(*test.activation, parts.front(), parts.back());
  };
  return {output, test.accumulate ? target.rounding().arithmetic : target.rounding().storage, expected};
}

// Each takes the result of the one before.
void check_products(const Target& target, const std::vector<LoraCase>& tests, const std::vector<int>& batches) {
  Rig rig(target, std::ranges::max(batches));
  Adapters adapters(rig);
  const int inputs = tests[0].matrices[0].base.input_width();
  std::vector feeds = {tests[0].norm ? rig.random_feed(inputs, 3) : rig.narrow_feed(inputs)};
  std::vector<std::vector<float>> earlier;
  for (const LoraCase& test : tests) {
    int width = 0;
    for (const AdaptedSpec& spec : test.matrices) width = (test.activation ? 0 : width) + spec.base.output_width();
    earlier.push_back(random_floats(test.accumulate ? Rig::kTokens * width : 0, 2));
    feeds.push_back(test.accumulate ? rig.feed(earlier.back(), width) : Feed{rig.buffer(width, false), width});
  }
  std::vector<Expected> all;
  all.reserve(tests.size());
  for (size_t at = 0; at < tests.size(); ++at) {
    all.push_back(add_product(target, rig, adapters, tests[at], feeds[at], feeds[at + 1], earlier[at]));
  }
  adapters.check(batches, all);
}

void check_lora(const Target& target, const std::string& name, const LoraCase& test) {
  run_case(name, [&] { check_products(target, {test}, test.batches); });
}

TEST_P(Ops, LoraProducts) {
  const Transforms transforms{.input_factors = random_floats(96, 1, 0.2F, 1), .input = {32}, .output = {16, {}, 4, 6}};
  check_lora(
      target(), "siblings of odd widths and ranks",
      {.matrices = {{{kGptq, 100, 131}, 3}, {{kGptq, 37, 131}, 0}, {{kInt8, 300, 131, true, true}, 21}}, .norm = true});
  check_lora(target(), "accumulated", {.matrices = {{{kGptq, 264, 1160}, 16}}, .accumulate = true});
  check_lora(target(), "transforms", {.matrices = {{{kInt8, 64, 96, true, true, transforms}, 8}}, .norm = true});
  check_lora(target(), "the highest rank", {.matrices = {{{kGptq, 40, 64}, kMaxLoraRank}}, .batches = {1, 17}});
  check_lora(target(), "gated", {{{{kGptq, 288, 128}, 8}, {{kGptq, 288, 128}, 40}}, Activation::silu, true});
  check_lora(target(), "only the value, of an odd width",
             {{{{kGptq, 45, 72}, 0}, {{kInt8, 45, 72, false, true}, 5}}, Activation::clamped_swish, true});
  check_lora(target(), "without a gate", {{{{kGptq, 70, 64}, 4}}, Activation::relu, true});
  check_lora(target(), "without a value", {{{{kGptq, 70, 64}, 4}}, Activation::gelu, true});
  check_lora(target(), "more rows than a wave",
             {.matrices = {{{kGptq, 8, 32}, 2}, {{kGptq, 8, 32}, 2}},
              .activation = Activation::silu,
              .norm = true,
              .batches = {2100}});
}

TEST_P(Ops, LoraAtRealSizes) {
  if (!target().gpu()) GTEST_SKIP() << "only a GPU cuts these otherwise than small ones";
  const std::vector<int> batches = {1, 1, 1, 4, 64, 64, 64, 600};
  const AdaptedSpec square{{kGptq, 4096, 4096}, 16};
  const AdaptedSpec narrow{{kGptq, 1024, 4096}, 16};
  const AdaptedSpec wide{{kGptq, 14336, 4096}, 16};
  check_lora(target(), "qkv", {.matrices = {square, narrow, narrow}, .norm = true, .batches = batches});
  check_lora(target(), "o", {.matrices = {square}, .accumulate = true, .batches = batches});
  check_lora(target(), "gate and up", {{wide, wide}, Activation::silu, true, false, batches});
  check_lora(target(), "down", {.matrices = {{{kGptq, 4096, 14336}, 64}}, .accumulate = true, .batches = batches});
}

// As from one attention to the next. The ranks are those of o, the gate, up, down, q, k and v.
void check_adapted_chain(const Target& target, const Format& format, int hidden, int width,
                         const std::array<int, 7>& ranks) {
  const auto matrix = [&](size_t index, int rows, int inputs) {
    return AdaptedSpec{{format, rows, inputs, index == 3 && width % 2 != 0, index % 2 == 0}, ranks[index]};
  };
  check_products(
      target,
      {{.matrices = {matrix(0, hidden, width)}, .accumulate = true},
       {{matrix(1, width, hidden), matrix(2, width, hidden)}, Activation::silu, true},
       {.matrices = {matrix(3, hidden, width)}, .accumulate = true},
       {.matrices = {matrix(4, width, hidden), matrix(5, 1000, hidden), matrix(6, 37, hidden)}, .norm = true}},
      {1, 1, 1, 2, 1, 1, 1, 1});
}

TEST_P(Ops, LoraInAChain) {
  if (!target().gpu()) GTEST_SKIP() << "only a GPU joins products";
  run_case("int4", [] { check_adapted_chain(target(), kGptq, 4096, 6144, {16, 16, 16, 16, 16, 16, 16}); });
  run_case("awkward", [] { check_adapted_chain(target(), kAwq, 1750, 12011, {3, 0, 21, 64, 8, 0, 40}); });
  run_case("some left out", [] { check_adapted_chain(target(), kFp8, 2300, 5100, {0, 8, 0, 65, 0, 0, 5}); });
  run_case("many rows for a block", [] { check_adapted_chain(target(), kBf16, 512, 30000, {4, 4, 4, 4, 4, 4, 4}); });
}

struct LoraExpertsCase {
  RouterMath router;
  std::array<int, 3> ranks{};  // of the gate, the up and the down
  int hidden = 136;
  int width = 44;
  bool gated = true;
  bool one_absent = false;
  bool one_always_chosen = false;
};

void check_experts(const Target& target, const LoraExpertsCase& test) {
  Rig rig(target, std::ranges::max(kLoraBatches));
  Adapters adapters(rig);
  const int hidden = test.hidden;
  std::vector<std::optional<Expert>> experts(test.router.experts + (test.one_always_chosen ? 1 : 0));
  for (size_t index = test.one_absent ? 1 : 0; index < experts.size(); ++index) {
    const auto load = [&](int role, int rows, int inputs) {
      return adapters.load({{kGptq, rows, inputs}, test.ranks[role]}, rows);
    };
    experts[index] = {test.gated ? load(0, test.width, hidden) : kAbsent, load(1, test.width, hidden),
                      load(2, hidden, test.width)};
  }
  const std::vector<float> earlier = random_floats(int64_t{Rig::kTokens} * hidden, 2);
  const std::vector<float> logits = random_floats(int64_t{Rig::kTokens} * test.router.experts, 3, 2);
  const PlainNorm norm = random_norm(hidden, 4);
  const Feed stream = rig.feed(earlier, hidden);
  const Activation activation = test.gated ? Activation::silu : Activation::relu;
  rig.add(MoeOp{stream.buffer, hidden, rig.load(norm), rig.feed(logits, test.router.experts).buffer, test.router,
                kAbsent, kAbsent, experts, activation, stream.buffer, true});

  const Rounding rounding = target.rounding();
  const auto expected = [&](int32_t token, size_t /*row*/, int slot, int /*rows*/) {
    const auto own = [&](const std::vector<float>& table, size_t width) {
      return std::span(table).subspan(token * width, width);
    };
    Row sums = exact(own(earlier, hidden));
    auto choices = PlainRouter{test.router}.choose(own(logits, test.router.experts));
    if (test.one_always_chosen) choices.push_back({test.router.experts, 1});
    for (const auto& [index, weight] : choices) {
      if (!experts[index]) continue;
      const auto [gate, up, down] = *experts[index];
      Row input = normalize(exact(own(earlier, hidden)), norm);
      for (Value& value : input) value = value * Value{test.router.weighs_input ? weight : 1};
      Row activated = activate(activation, adapters.multiply(test.gated ? gate : up, slot, input, rounding),
                               adapters.multiply(up, slot, input, rounding));
      for (Value& value : activated) value.variance *= test.gated ? 1 : 2;
      const Row results = adapters.multiply(down, slot, activated, rounding);
      for (int col = 0; col < hidden; ++col) {
        sums[col] = sums[col] + results[col] * rounded({test.router.weighs_input ? 1 : weight}, rounding.storage);
      }
    }
    return sums;
  };
  adapters.check(kLoraBatches, {{stream, rounding.arithmetic, expected}});
}

TEST_P(Ops, LoraExperts) {
  const auto check_with = [](const char* name, const LoraExpertsCase& test) {
    run_case(name, [&] { check_experts(target(), test); });
  };
  check_with("alike", {.router = {5, 2}, .ranks = {8, 8, 8}, .hidden = 128, .width = 128, .one_always_chosen = true});
  check_with("one on another rank", {.router = {4, 3}, .ranks = {3, 18, 0}, .one_absent = true});
  check_with("only down", {.router = {3, 2}, .ranks = {0, 0, 5}});
  check_with("weights on the input", {.router = {.experts = 3, .top_k = 1, .weighs_input = true}, .ranks = {4, 4, 4}});
  check_with("without gates", {.router = {3, 2}, .ranks = {0, 4, 4}, .gated = false});
}

}  // namespace
}  // namespace nibble::testing
