#include <algorithm>

#include "backend/rig.h"

// The ops that only images need.
namespace nibble::testing {
namespace {

constexpr int kMaxPatchRows = 600;

TEST_P(Ops, InjectImages) {
  constexpr int kWidth = 75;
  const std::vector<float> words = random_floats(int64_t{Rig::kTokens} * kWidth, 1);
  Rig rig(target(), kMaxPatchRows);
  const Feed values = rig.feed(words, kWidth);
  rig.add(InjectOp{values.buffer, kWidth});
  // Steps of one row come with an image and without, as a GPU replays those.
  const std::vector<std::pair<int, std::vector<Range>>> steps = {
      {1, {}}, {1, {{0, 1}}}, {1, {}}, {600, {{3, 280}, {285, 1}, {500, 100}}}, {1, {{0, 1}}}, {17, {}}};
  for (uint64_t seed = 2; const auto& [rows, images] : steps) {
    Step step = rig.random_step(rows);
    step.image_rows = images;
    std::vector<float> expected;
    for (const int32_t token : step.tokens) {
      std::copy_n(&words[size_t{1} * token * kWidth], kWidth, std::back_inserter(expected));
    }
    for (const Range image : images) {
      const std::vector<float> embeddings = random_floats(image.count * kWidth, ++seed);
      std::ranges::copy(embeddings, std::back_inserter(step.image_values));
      std::ranges::copy(embeddings, expected.begin() + image.first * kWidth);
    }
    rig->forward(step);
    ASSERT_EQ(rig.read(values).values, expected);
  }
}

TEST_P(Ops, MergePatches) {
  for (const auto& [width, rows, factor] :
       {std::tuple{1152, 9, 3.75F}, {75, 16, 0.0625F}, {1408, 4, 0.0F}, {75, 9, 0.0F}}) {
    const int tokens = kMaxPatchRows / rows;
    const int merged_width = factor == 0 ? rows * width : width;
    const std::vector<float> patches = random_floats(int64_t{tokens} * rows * width, 1);
    Rig rig(target(), kMaxPatchRows);
    const MergeOp op{rig.buffer(width, true), width, rows, factor, rig.buffer(merged_width, true)};
    rig.add(op);
    rig->write(op.input, width, patches);
    rig->forward(rig.random_step(tokens));
    const double error = target().rounding().arithmetic;
    ASSERT_TRUE(matches(
        rig.read(op.output, merged_width), error,
        [&](size_t token) {
          Row own = exact(std::span(patches).subspan(token * op.rows * op.width, size_t{1} * op.rows * op.width));
          if (op.factor == 0) return own;
          Row sums(op.width);
          for (size_t at = 0; at < own.size(); ++at) {
            sums[at % op.width] = rounded(sums[at % op.width] + rounded(own[at] * Value{op.factor}, error), error);
          }
          return sums;
        }))
        << width << " wide, " << rows << " rows";
  }
}

TEST_P(Ops, Rescale) {
  constexpr int kFirst = 24;
  for (const int width : {75, 1152}) {
    const std::vector<float> offsets = random_floats(width, 1);
    const std::vector<float> factors = random_floats(width, 2);
    Rig rig(target(), kMaxPatchRows);
    const Feed input = rig.random_feed(width);
    const RescaleOp clip{
        input.buffer, width, rig.buffer(width, false), 0, rig.load(std::vector{-0.5F}), rig.load(std::vector{1.25F})};
    const RescaleOp standardize{
        input.buffer,     width, rig.buffer(kFirst + width, true), kFirst, kAbsent, kAbsent, rig.load(offsets),
        rig.load(factors)};
    rig.add(clip);
    rig.add(standardize);
    rig->forward(rig.random_step(130));
    const Results given = rig.read(input);
    ASSERT_TRUE(matches(rig.read(clip.output, width), target().rounding().storage, [&](size_t index) {
      Row row = exact(given[index]);
      for (Value& value : row) value.mean = std::clamp(value.mean, -0.5, 1.25);
      return row;
    }));
    const Results results = rig.read(standardize.output, kFirst + width);
    for (size_t at = 0; at < given.values.size(); ++at) {
      const size_t col = at % width;
      ASSERT_FLOAT_EQ(results[at / width][kFirst + col], (given.values[at] - offsets[col]) * factors[col]);
    }
  }
}

}  // namespace
}  // namespace nibble::testing
