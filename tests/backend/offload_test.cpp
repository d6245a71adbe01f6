#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>

#include "backend/cuda/offload/expert_slots.h"
#include "backend/cuda/offload/host_mixture.h"
#include "backend/rig.h"
#include "quant/sources/random_source.h"

// What the CPU does for a GPU's experts in host memory. None of it needs the GPU.
namespace nibble::cuda {
namespace {

using testing::MatrixSpec;

float scale_value(ScaleKind kind, const std::byte* scale) {
  if (kind == ScaleKind::f16) return f16_to_float(load_unaligned<uint16_t>(scale));
  if (kind == ScaleKind::bf16) return bf16_to_float(load_unaligned<uint16_t>(scale));
  if (kind == ScaleKind::f32) return load_unaligned<float>(scale);
  return (kind == ScaleKind::e8m0 ? e8m0_to_float : e4m3_to_float)(load_unaligned<uint8_t>(scale));
}

// As the GPU's repack kernel lays a matrix out.
class HostUnits {
 public:
  HostUnits(const MatrixSource& source, std::span<const float> bias) {
    const Encoding& encoding = source.encoding();
    units_.resize(all_unit_bytes(encoding));
    view = {.units = units_.data(),
            .bias = bias.empty() ? nullptr : bias.data(),
            .column_order = source.column_order().empty() ? nullptr : source.column_order().data(),
            .table = source.table().data(),
            .rows = static_cast<int>(encoding.rows),
            .inputs = static_cast<int>(encoding.inputs),
            .cols = static_cast<int>(encoding.cols),
            .global_scale = source.global_scale(),
            .layout = unit_layout(encoding)};
    std::vector<std::byte> codes(encoding.code_bytes_per_row() + 4);
    std::vector<std::byte> scales(encoding.scale_bytes_per_row());
    std::vector<uint8_t> zeros(encoding.groups());
    for (int row = 0; row < view.rows; ++row) {
      source.read(row, 1, {codes.data(), scales.data(), zeros.data()});
      for (int col = 0; col < view.cols; ++col) put(encoding, row, col, codes, scales, zeros);
      if (has_row_scales(encoding)) row_scales_.push_back(scale_value(encoding.scales, scales.data()));
    }
    if (row_scales_.empty()) return;
    row_scales_.resize(round_up(view.rows, kTileRows));
    view.row_scales = row_scales_.data();
  }

  MatrixView view;

 private:
  void put(const Encoding& encoding, int row, int col, std::span<const std::byte> codes,
           std::span<const std::byte> scales, std::span<const uint8_t> zeros) const {
    const UnitLayout& layout = view.layout;
    const int bits = code_bits(layout.codes);
    const int cols = unit_cols(layout.codes);
    const uint32_t code = load_unaligned<uint32_t>(&codes[col * bits / 8]) >> (col * bits % 8) & (~0U >> (32 - bits));
    const FragmentPlace place = fragment_place(row % kTileRows, col % cols);
    std::byte* unit = view.unit(row / kTileRows, col / cols);
    std::byte* at = unit + word_offset(place.lane, code_word(layout.codes, place));
    const uint32_t word = load_unaligned<uint32_t>(at) | place_code(layout.codes, place, code);
    std::memcpy(at, &word, sizeof word);
    const size_t entry = col % cols * layout.groups / cols * kTileRows + row % kTileRows;
    const size_t group = encoding.group == kOneGroupPerRow ? 0 : col / encoding.group;
    const size_t size = scale_bytes(layout.scales);
    std::ranges::copy(scales.subspan(group * size, size), unit + unit_code_bytes(layout.codes) + entry * size);
    if (layout.has_zeros) unit[layout.zeros_at + entry] = std::byte{zeros[group]};
  }

  std::vector<std::byte> units_;
  std::vector<float> row_scales_;
};

const testing::Target kTarget{DeviceKind::cuda, Precision::float32};

struct RandomMatrix {
  RandomMatrix(const MatrixSpec& spec, uint64_t seed)
      : source(spec.encoding(kTarget), seed,
               spec.scattered ? testing::scattered_columns(spec.encoding(kTarget), seed) : std::vector<int32_t>()),
        bias(testing::random_floats(spec.bias ? spec.rows : 0, seed)),
        plain{source, bias, {}, spec.rows},
        units(source, bias) {}

  RandomSource source;
  std::vector<float> bias;
  testing::PlainMatrix plain;
  HostUnits units;
};

void check_host_product(const MatrixSpec& spec, int rows, const TileKernels& kernels, bool rounds) {
  const RandomMatrix matrix(spec, 1);
  const MatrixView& view = matrix.units.view;
  const std::vector<float> inputs = testing::random_floats(rows * spec.inputs, 4);
  std::vector<std::vector<float>> arranged(rows, std::vector<float>(arranged_floats(view)));
  std::vector<std::vector<RoundedUnit>> rounded(rows, std::vector<RoundedUnit>(view.units_per_tile()));
  std::vector<const float*> arranged_rows;
  std::vector<const RoundedUnit*> rounded_rows;
  for (int row = 0; row < rows; ++row) {
    arrange_input(view, &inputs[row * spec.inputs], 1, arranged[row].data());
    kernels.round(arranged[row].data(), rounded[row]);
    arranged_rows.push_back(arranged[row].data());
    rounded_rows.push_back(rounded[row].data());
  }
  testing::Results results{std::vector<float>(rows * spec.rows), static_cast<size_t>(spec.rows)};
  for (int tile = 0; tile < view.tiles(); ++tile) {
    const TileResults own = rounds ? kernels.multiply_rounded(view, tile, rounded_rows, view.units)
                                   : kernels.multiply(view, tile, arranged_rows, view.units);
    const int64_t first = int64_t{tile} * kTileRows;
    for (int row = 0; row < rows; ++row) {
      std::copy_n(own[row].begin(), std::min<int64_t>(kTileRows, spec.rows - first),
                  &results.values[row * spec.rows + first]);
    }
  }
  const double step = std::fabs(std::ranges::max(inputs, {}, [](float value) { return std::fabs(value); })) / 32767.0;
  ASSERT_TRUE(testing::matches(results, kTarget.rounding().arithmetic, [&](size_t row) {
    testing::Row input = testing::exact(std::span(inputs).subspan(row * spec.inputs, spec.inputs));
    for (testing::Value& value : input) value.variance = rounds ? step * step / 12 : 0;
    return matrix.plain.multiply(input, kTarget.rounding());
  }));
}

TEST(HostProduct, ReadsEveryFormatInTheGpusLayout) {
  using enum CodeKind;
  int index = 0;
  for (const CodeKind codes : {int4, int8, fp4, table4, fp8, bf16, f16, f32}) {
    for (const testing::Format& format : testing::all_formats(codes)) {
      for (const int rows : {1, 2 + index % 3}) {
        const bool scattered = ++index % 5 == 0 && format.scales != ScaleKind::none;
        const MatrixSpec spec{format, index % 3 == 0 ? 32 : 21, index % 4 == 0 ? 384 : 201, scattered, index % 7 < 3};
        for (const TileKernels& kernels : supported_tile_kernels()) {
          testing::run_case(spec.name(), [&] { check_host_product(spec, rows, kernels, false); });
          if (!takes_rounded_input(codes)) continue;
          testing::run_case(spec.name() + " in int16", [&] { check_host_product(spec, rows, kernels, true); });
        }
      }
    }
  }
}

TEST(HostProduct, RoundingKeepsZerosAndPassesNanOn) {
  for (const TileKernels& kernels : supported_tile_kernels()) {
    std::array<float, size_t{2} * kColumnMultiple> values{};
    values.back() = std::numeric_limits<float>::quiet_NaN();
    std::array<RoundedUnit, 2> units{};
    kernels.round(values.data(), units);
    EXPECT_TRUE(std::isfinite(units[0].scale));
    EXPECT_EQ(std::ranges::max(units[0].pairs), 0);
    EXPECT_TRUE(std::isnan(units[1].scale));
  }
}

// Experts that differ in width, encoding and column order, of which the last has no gate.
class HostMixtureTest : public ::testing::TestWithParam<Precision> {
 protected:
  static constexpr int kWidth = 200;

  HostMixtureTest() {
    using namespace testing;
    add(MatrixSpec{kGptq, 128, kWidth}, {kGptq, 128, kWidth}, {kGptq, kWidth, 128});
    add(MatrixSpec{kAwq, 72, kWidth, true}, {kFp8, 72, kWidth, false, true}, {kNf4, kWidth, 72, true, true});
    add(MatrixSpec{kBf16, 40, kWidth}, {kBf16, 40, kWidth}, {kBf16, kWidth, 40});
    add(std::nullopt, {kInt8, 130, kWidth}, {{CodeKind::f32}, kWidth, 130});
  }

  // Token t chooses every expert but t % 5.
  void check(int tokens, bool weighs_input) {
    using namespace testing;
    const std::vector<float> inputs = random_floats(int64_t{tokens} * kWidth, tokens);
    const auto weight_of = [](size_t token, size_t expert) {
      return 0.25F * static_cast<float>(1 + (token + expert) % 3);
    };
    std::vector<HostRow> rows;
    for (size_t expert = 0; expert < experts_.size(); ++expert) {
      for (int token = 0; token < tokens; ++token) {
        if (expert != token % 5U) rows.push_back({&experts_[expert], token, weight_of(token, expert)});
      }
    }
    Results sums{std::vector<float>(inputs.size(), 1e9F), kWidth};
    mixture_.run({rows, inputs.data(), sums.values.data(), tokens, kWidth, gating_of(kActivation), weighs_input});
    const Rounding rounding = Target{DeviceKind::cuda, GetParam()}.rounding();
    EXPECT_TRUE(matches(sums, rounding.arithmetic, [&](size_t token) {
      Row total(kWidth);
      for (size_t expert = 0; expert < experts_.size(); ++expert) {
        if (expert == token % 5) continue;
        const Value weight{weight_of(token, expert)};
        Row input = exact(std::span(inputs).subspan(token * kWidth, kWidth));
        for (Value& value : input) value = weighs_input ? value * weight : value;
        const auto& [gate, up, down] = plain_[expert];
        const Row results = down->multiply(
            activate(kActivation, gate->multiply(input, rounding), up->multiply(input, rounding)), rounding);
        for (int col = 0; col < kWidth; ++col) {
          total[col] = total[col] + (weighs_input ? results[col] : results[col] * weight);
        }
      }
      return total;
    }));
  }

 private:
  static constexpr Activation kActivation = Activation::clamped_swish;

  void add(const std::optional<MatrixSpec>& gate_spec, const MatrixSpec& up_spec, const MatrixSpec& down_spec) {
    const RandomMatrix& up = matrices_.emplace_back(up_spec, matrices_.size());
    const RandomMatrix& gate = gate_spec ? matrices_.emplace_back(*gate_spec, matrices_.size()) : up;
    const RandomMatrix& down = matrices_.emplace_back(down_spec, matrices_.size());
    experts_.emplace_back(gate.units.view, up.units.view, down.units.view);
    plain_.push_back({&gate.plain, &up.plain, &down.plain});
  }

  std::deque<RandomMatrix> matrices_;
  std::vector<HostExpert> experts_;
  std::vector<std::array<const testing::PlainMatrix*, 3>> plain_;
  HostMixture mixture_{3, GetParam()};
};

// The largest job takes several waves, and leaves its values in the storage of the next.
TEST_P(HostMixtureTest, SumsEachTokensExperts) {
  for (const int tokens : {1, 170, 2, 7, 1}) check(tokens, false);
  check(6, true);
}

INSTANTIATE_TEST_SUITE_P(, HostMixtureTest, ::testing::Values(Precision::float32, Precision::fast));

std::vector<int> rows_of(int experts, std::initializer_list<int> chosen) {
  std::vector<int> rows(experts);
  for (const int expert : chosen) ++rows[expert];
  return rows;
}

TEST(ExpertSlots, SplitsMissesSoThatBothSidesEndTogether) {
  const std::vector<int> rows = rows_of(10, {0, 1, 2, 3, 4, 5});
  EXPECT_EQ(ExpertSlots(10, 8).admit(rows, {.upload = 1, .compute = 1}).size(), 3);
  EXPECT_EQ(ExpertSlots(10, 8).admit(rows, {.upload = 2, .compute = 1}).size(), 2);
  EXPECT_EQ(ExpertSlots(10, 8).admit(rows, {.upload = 1, .compute = 1, .latency = 1.5}).size(), 2);
  EXPECT_EQ(ExpertSlots(10, 8).admit(rows, {.upload = 1, .compute = 100}).size(), 6);
  EXPECT_EQ(ExpertSlots(10, 4).admit(rows, {.upload = 1, .compute = 100}).size(), 4);
  EXPECT_EQ(ExpertSlots(10, 8).admit(rows_of(10, {1, 7, 7, 7, 2}), {.upload = 2, .compute = 1}), std::vector{7});
}

TEST(ExpertSlots, EvictsTheLongestUnused) {
  ExpertSlots slots(5, 3);
  for (const int expert : {0, 1, 2, 0, 3}) slots.admit(rows_of(5, {expert}), {.upload = 1, .compute = 2});
  EXPECT_EQ(slots.slot_of(1), kAbsent);
  for (const int expert : {0, 2, 3}) EXPECT_NE(slots.slot_of(expert), kAbsent);
}

TEST(ExpertSlots, LearnsOverALinkThatIsNeverTheQuicker) {
  ExpertSlots slots(4, 2);
  for (int step = 0; step < 100; ++step) slots.admit(rows_of(4, {3}), {.upload = 10, .compute = 1});
  EXPECT_NE(slots.slot_of(3), kAbsent);
}

TEST(ExpertSlots, NeverTakesASlotFromAnExpertOfTheSameStep) {
  std::mt19937 random(1);
  ExpertSlots slots(24, 7);
  for (int step = 0; step < 500; ++step) {
    std::vector<int> rows(24);
    for (unsigned choices = random() % 12; choices > 0; --choices) ++rows[random() % 24];
    std::vector<int> before(24);
    for (int expert = 0; expert < 24; ++expert) before[expert] = slots.slot_of(expert);
    const std::vector<int> uploads =
        slots.admit(rows, {.upload = 1, .compute = 0.1 * static_cast<double>(random() % 40)});
    std::vector<int> owners(7);
    for (int expert = 0; expert < 24; ++expert) {
      const int slot = slots.slot_of(expert);
      const bool uploaded = std::ranges::count(uploads, expert) != 0;
      ASSERT_EQ(uploaded, before[expert] == kAbsent && slot != kAbsent);
      ASSERT_TRUE(uploaded || slot == before[expert] || (slot == kAbsent && rows[expert] == 0));
      ASSERT_TRUE(slot == kAbsent || ++owners[slot] == 1);
    }
  }
}

}  // namespace
}  // namespace nibble::cuda
