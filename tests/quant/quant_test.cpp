#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "quant/encoding_choice.h"
#include "quant/sources/decode_source.h"
#include "quant/sources/rounded_source.h"

namespace nibble::testing {
namespace {

std::vector<float> fields_of(const std::vector<uint32_t>& words, int bits, int count,
                             FieldOrder order = FieldOrder::stream, Element element = Element::unsigned_int,
                             bool less_one = false) {
  const Plane plane{.data = reinterpret_cast<const std::byte*>(words.data()),
                    .word_stride = 4,
                    .element = element,
                    .order = order,
                    .bits = static_cast<uint8_t>(bits),
                    .word_bytes = 4,
                    .less_one = less_one};
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = plane.value(0, i);
  return values;
}

using Floats = std::vector<float>;

TEST(Plane, ReadsEachFieldOrder) {
  EXPECT_EQ(fields_of({0x76543210}, 4, 8), (Floats{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(fields_of({0x75316420}, 4, 8, FieldOrder::interleaved), (Floats{0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(fields_of({0x67452301}, 4, 8, FieldOrder::high_first), (Floats{0, 1, 2, 3, 4, 5, 6, 7}));
}

TEST(Plane, ThreeBitFieldsStraddleWordsUnlessPadded) {
  EXPECT_EQ(fields_of({0x40000000, 3}, 3, 11).back(), 5);
  EXPECT_EQ(fields_of({0x40000000, 3}, 3, 11, FieldOrder::padded).back(), 3);
}

TEST(Plane, SignedAndOffsetIntegersDiffer) {
  EXPECT_EQ(fields_of({0xF80}, 4, 3, FieldOrder::stream, Element::signed_int), (Floats{0, -8, -1}));
  EXPECT_EQ(fields_of({0xF80}, 4, 3, FieldOrder::stream, Element::offset_int), (Floats{-8, 0, 7}));
}

TEST(Plane, AZeroPointOfZeroBorrowedFromItsNeighbour) {
  EXPECT_EQ(fields_of({0x88888850 - 0x11111111}, 4, 3, FieldOrder::stream, Element::unsigned_int, true),
            (Floats{0, 5, 8}));
  EXPECT_EQ(fields_of({0b100'111}, 3, 2, FieldOrder::stream, Element::unsigned_int, true), (Floats{0, 5}));
}

TEST(Plane, SixBitFloatsHaveTheirPublishedRange) {
  EXPECT_EQ(fields_of({31 | 33 << 6}, 6, 2, FieldOrder::stream, Element::e2m3), (Floats{7.5, -0.125}));
  EXPECT_EQ(fields_of({31 | 33 << 6}, 6, 2, FieldOrder::stream, Element::e3m2), (Floats{28, -0.0625}));
}

TEST(RoundedSource, MovesNoWeightByMoreThanAStep) {
  constexpr int64_t kRows = 5;
  constexpr int64_t kCols = 200;
  std::vector<float> weights(kRows * kCols);
  for (int64_t at = kCols; at < std::ssize(weights); ++at) weights[at] = std::sin(static_cast<float>(at * at));
  const QuantMatrix matrix{.rows = {kRows},
                           .cols = {kCols},
                           .codes = {.data = reinterpret_cast<const std::byte*>(weights.data()),
                                     .line_stride = 4 * kCols,
                                     .word_stride = 4,
                                     .bits = 32,
                                     .word_bytes = 4}};
  for (const int bits : {4, 8}) {
    const std::vector<float> rounded = decode_rows(
        RoundedSource(matrix, rounded_encoding(kRows, kCols, bits == 4 ? CodeKind::int4 : CodeKind::int8, 32)), 0,
        kRows);
    const double step = 2.0 / (1 << bits);
    double squares = 0;
    for (size_t at = 0; at < weights.size(); ++at) {
      ASSERT_NEAR(rounded[at], weights[at], at < kCols ? 0 : 1.5 * step);
      squares += std::pow(rounded[at] - weights[at], 2);
    }
    EXPECT_LT(std::sqrt(squares / kRows / kCols), step / 2);
  }
}

// Random matrices in every packing that a reader can describe, and in many that no producer writes.
class Generator {
 public:
  explicit Generator(uint32_t seed) : random_(seed) {}

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  Range range_in(int64_t total) {
    const int64_t first = below(2) == 0 ? below(total) : below(total) / 16 * 16;
    return {first, below(3) == 0 ? total - first : 1 + below(total - first)};
  }

  QuantMatrix matrix() {
    constexpr std::array<std::pair<Element, int>, 16> kCodes = {{{Element::unsigned_int, 2},
                                                                 {Element::unsigned_int, 3},
                                                                 {Element::unsigned_int, 4},
                                                                 {Element::unsigned_int, 8},
                                                                 {Element::signed_int, 4},
                                                                 {Element::signed_int, 8},
                                                                 {Element::offset_int, 4},
                                                                 {Element::offset_int, 5},
                                                                 {Element::offset_int, 8},
                                                                 {Element::table, 4},
                                                                 {Element::e2m1, 4},
                                                                 {Element::e2m3, 6},
                                                                 {Element::e3m2, 6},
                                                                 {Element::e4m3, 8},
                                                                 {Element::bf16, 16},
                                                                 {Element::f32, 32}}};
    const auto [element, bits] = one_of(kCodes);
    QuantMatrix matrix{.rows = {1 + below(40)}, .cols = {below(2) == 0 ? 32 * (1 + below(9)) : 1 + below(300)}};
    matrix.codes = plane(matrix.rows.count, matrix.cols.count, element, bits);
    matrix.bias = plane(matrix.rows.count, 1, Element::f16, 16);
    if (!is_wide_float(element)) add_scales(matrix);
    return matrix;
  }

  Plane plane(int64_t rows, int64_t cols, Element element, int bits) {
    Plane plane{.name = "tensor", .element = element, .bits = static_cast<uint8_t>(bits)};
    const bool packed = bits < 8 || (is_integer(element) && bits == 8 && below(2) == 0);
    plane.word_bytes = !packed ? bits / 8 : below(2) == 0 ? 4 : 1 << below(4);
    plane.packs_rows = packed && below(3) == 0;
    if (bits == 4 && below(2) == 0) {
      plane.order = plane.word_bytes == 4 ? FieldOrder::interleaved : FieldOrder::high_first;
    }
    if ((bits == 3 || bits == 5) && plane.word_bytes == 4 && below(2) == 0) plane.order = FieldOrder::padded;
    const int64_t lines = plane.packs_rows ? cols : rows;
    const int64_t fields = plane.packs_rows ? rows : cols;
    const int64_t words =
        ceil_div(plane.first_bit(bits == 4 ? round_up(fields, 8) : fields) + 4, 8 * plane.word_bytes) -
        (bits >= 8 && !packed ? 1 : 0);
    const bool transposed = below(2) == 0;
    plane.line_stride = plane.word_bytes * (transposed ? 1 : words);
    plane.word_stride = plane.word_bytes * (transposed ? lines : 1);

    std::vector<std::byte>& bytes = storage_.emplace_back(lines * words * plane.word_bytes);
    // Floats get a clear bit in their exponent, and so are finite.
    const bool is_float = element >= Element::e4m3;
    for (std::byte& byte : bytes) {
      byte = static_cast<std::byte>(element == Element::e8m0 ? 120 + below(10) : random_() & (is_float ? 0xBF : 0xFF));
    }
    plane.data = bytes.data();
    return plane;
  }

 private:
  template <class List>
  typename List::value_type one_of(const List& list) {
    return list[below(std::ssize(list))];
  }

  void add_scales(QuantMatrix& matrix) {
    matrix.rows.block = one_of(std::array<int64_t, 4>{1, 1, 16, kWholeAxis});
    matrix.cols.block = one_of(std::array<int64_t, 8>{8, 16, 24, 32, 64, 128, 256, kWholeAxis});
    matrix.groups = ceil_div(matrix.cols.count, matrix.cols.block);
    const int64_t grid_rows = ceil_div(matrix.rows.count, matrix.rows.block);
    const auto [element, bits] = one_of(std::array<std::pair<Element, int>, 5>{
        {{Element::f16, 16}, {Element::bf16, 16}, {Element::f32, 32}, {Element::e4m3, 8}, {Element::e8m0, 8}}});
    matrix.scales = plane(grid_rows, matrix.groups, element, bits);
    if (is_integer(matrix.codes.element) && below(2) == 0) {
      matrix.zeros = plane(grid_rows, matrix.groups, matrix.codes.element, matrix.codes.bits);
      matrix.zeros.less_one = below(2) == 0;
    }
    if (matrix.codes.element == Element::table) matrix.table = plane(16, 1, Element::f16, 16);
    if (below(3) == 0) matrix.global_scale = plane(1, 1, Element::f16, 16);
    if (below(3) != 0) return;
    std::vector<int32_t>& groups = groups_.emplace_back(matrix.cols.count);
    for (int64_t col = 0; col < matrix.cols.count; ++col) groups[col] = static_cast<int32_t>(col / matrix.cols.block);
    if (below(4) != 0) std::ranges::shuffle(groups, random_);
    matrix.indexed_inputs = matrix.cols.count;
    matrix.column_groups = {.data = reinterpret_cast<const std::byte*>(groups.data()),
                            .name = "g_idx",
                            .line_stride = 4,
                            .element = Element::signed_int,
                            .bits = 32,
                            .word_bytes = 4};
  }

  std::mt19937 random_;
  std::vector<std::vector<std::byte>> storage_;
  std::vector<std::vector<int32_t>> groups_;
};

constexpr uint32_t kCases = 1500;

TEST(QuantMatrix, DecodingASliceEqualsSlicingTheDecodedMatrix) {
  for (uint32_t seed = 0; seed < kCases; ++seed) {
    Generator generator(seed);
    const QuantMatrix matrix = generator.matrix();
    const Floats whole = MatrixValues(matrix).decode();
    // As a fused tensor is first cut into its matrices, and then between ranks.
    const int64_t step = 1 + generator.below(2);
    Range outer = generator.range_in(matrix.rows.count);
    outer.count = ceil_div(outer.count, step);
    const Range rows = generator.range_in(outer.count);
    const Range cols = generator.range_in(matrix.cols.count);
    const QuantMatrix slice = matrix.slice_rows(outer, step).slice_rows(rows).slice_cols(cols);

    Floats expected;
    Floats expected_bias;
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const int64_t stored = outer.first + row * step;
      const auto start = whole.begin() + stored * matrix.cols.count + cols.first;
      expected.insert(expected.end(), start, start + cols.count);
      expected_bias.push_back(matrix.bias.value(stored, 0));
    }
    ASSERT_EQ(MatrixValues(slice).decode(), expected) << "seed " << seed;
    ASSERT_EQ(MatrixValues(slice).bias(), expected_bias) << "seed " << seed;

    // What the kernels get must be the same again, to the bit.
    const Repacker repacker(slice, generator.below(2) == 0 ? 32 : 64);
    ASSERT_EQ(decode_rows(repacker, 0, rows.count), expected) << "seed " << seed << ": " << slice.describe();
  }
}

TEST(Repacker, GivesManyRowsAsItGivesOneAndKeepsToThePlan) {
  for (uint32_t seed = 0; seed < kCases; ++seed) {
    Generator generator(seed);
    const QuantMatrix matrix = generator.matrix();
    const Repacker repacker(matrix, 32);
    const Encoding& encoding = repacker.encoding();
    ASSERT_LE(encoding.bytes_per_row(), planned_encoding(matrix, 32).bytes_per_row()) << "seed " << seed;
    const auto read = [&](int64_t rows_at_once) {
      std::array<std::vector<std::byte>, 3> arrays;
      const std::array strides = {encoding.code_bytes_per_row(), encoding.scale_bytes_per_row(),
                                  encoding.zero_bytes_per_row()};
      for (size_t i = 0; i < 3; ++i) arrays[i].assign(encoding.rows * strides[i], static_cast<std::byte>(rows_at_once));
      for (int64_t row = 0; row < encoding.rows; row += rows_at_once) {
        repacker.read(row, rows_at_once,
                      {arrays[0].data() + row * strides[0], arrays[1].data() + row * strides[1],
                       reinterpret_cast<uint8_t*>(arrays[2].data()) + row * strides[2]});
      }
      return arrays;
    };
    const auto all = read(encoding.rows);
    ASSERT_EQ(all, read(1)) << "seed " << seed;
    ASSERT_TRUE(repacker.in_place() == nullptr ||
                std::ranges::equal(all[0], std::span(repacker.in_place(), all[0].size())))
        << "seed " << seed;
  }
}

// y = output(W input(x * factors) + bias), for a view that may cut through runs.
Floats product(const QuantMatrix& matrix, Floats x) {
  const MatrixValues values(matrix);
  const Transforms transforms = values.transforms();
  for (size_t i = 0; i < transforms.input_factors.size(); ++i) x[i] *= transforms.input_factors[i];
  x.insert(x.begin(), transforms.input.before, 0);
  x.resize(matrix.cols.count);
  rotate(transforms.input, x);
  Floats y = values.bias();
  y.resize(matrix.rows.count);
  for (int64_t row = 0; row < matrix.rows.count; ++row) {
    for (int64_t col = 0; col < matrix.cols.count; ++col) y[row] += values.weight(row, col) * x[col];
  }
  rotate(transforms.output, y);
  return {y.begin() + transforms.output.before, y.end() - transforms.output.after};
}

TEST(QuantMatrix, PartsAddUpEvenWhenCutsCrossARotation) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    Generator generator(seed);
    QuantMatrix matrix{.rows = {.count = 48, .rotation_size = 16}, .cols = {.count = 96, .rotation_size = 32}};
    matrix.codes = generator.plane(48, 96, Element::f16, 16);
    matrix.input_factors = generator.plane(96, 1, Element::f16, 16);
    Floats x(96);
    std::iota(x.begin(), x.end(), -40.0F);
    const Floats whole = product(matrix, x);

    const Range rows = generator.range_in(48);
    const int64_t cut = 1 + generator.below(95);
    const Floats left = product(matrix.slice_rows(rows).slice_cols({0, cut}), {x.begin(), x.begin() + cut});
    const Floats right = product(matrix.slice_rows(rows).slice_cols({cut, 96 - cut}), {x.begin() + cut, x.end()});
    ASSERT_EQ(std::ssize(left), rows.count);
    for (int64_t row = 0; row < rows.count; ++row) {
      ASSERT_NEAR(left[row] + right[row], whole[rows.first + row], 1e-3) << "seed " << seed;
    }
  }
}

TEST(Rotation, WalshHadamardIsTheSignedMatrixOverItsRoot) {
  Floats values = {1, 2, 3, 4, 0, 0, 0, 2};
  rotate({.size = 4}, values);
  EXPECT_EQ(values, (Floats{5, -1, -2, 0, 1, -1, -1, 1}));
}

}  // namespace
}  // namespace nibble::testing
