#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/rig.h"

// The ops at the two ends of an encoder, and its LayerNorm.
namespace nibble::testing {
namespace {

constexpr int kMaxRows = 600;

// The lengths of each step's sequences. Steps of single rows recur, as a GPU replays those.
const std::vector<std::vector<int>> kSteps = {{1},   {17, 1, 130, 2}, {1, 1, 1, 1, 1},
                                              {512}, {1, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1}};

// The second half of every other sequence is a second segment.
Step step_of(Rig& rig, const std::vector<int>& lengths) {
  Step step;
  for (const int length : lengths) {
    step.add_sequence(rig.random_step(length).tokens, 0);
    step.sequences.back().second_segment = step.sequences.size() % 2 == 1 ? length / 2 : 0;
    step.output_rows.push_back(static_cast<int32_t>(step.tokens.size()) - 1);
  }
  return step;
}

TEST_P(Ops, EmbedPositionsAndSegments) {
  constexpr int kWidth = 75;
  constexpr int kFirstPosition = 2;
  const std::vector<float> words = random_floats(int64_t{Rig::kTokens} * kWidth, 1);
  const std::vector<float> positions = random_floats(int64_t{514} * kWidth, 2);
  const std::vector<float> segments = random_floats(int64_t{2} * kWidth, 3);
  Rig rig(target(), kMaxRows);
  const Feed sums = rig.feed(words, kWidth);
  rig.add(EmbedOp{rig.load_table(positions, kWidth), -kFirstPosition, 1, sums.buffer, EmbedKey::position, true});
  rig.add(EmbedOp{rig.load_table(segments, kWidth), 0, 1, sums.buffer, EmbedKey::segment, true});
  for (const std::vector<int>& lengths : kSteps) {
    const Step step = step_of(rig, lengths);
    rig->forward(step);
    std::vector<float> expected;
    for (const StepSequence& sequence : step.sequences) {
      for (int at = 0; at < sequence.rows * kWidth; ++at) {
        const int position = at / kWidth;
        const bool second = sequence.second_segment != 0 && position >= sequence.second_segment;
        expected.push_back(words[step.tokens[sequence.first_row + position] * kWidth + at % kWidth] +
                           positions[kFirstPosition * kWidth + at] + segments[(second ? kWidth : 0) + at % kWidth]);
      }
    }
    ASSERT_EQ(rig.read(sums).values, expected);
  }
}

void check_layer_norm(const Target& target, int width) {
  const std::vector<float> table = random_floats(int64_t{Rig::kTokens} * width, 1, 3, 2);
  const std::vector<float> bias = random_floats(width, 2);
  const PlainNorm norm = random_norm(width, 3);
  Rig rig(target, kMaxRows);
  const Feed values = rig.feed(table, width);
  rig.add(LayerNormOp{values.buffer, width, *rig.load(std::optional(norm)), rig.load(bias)});
  const double error = target.rounding().arithmetic;
  for (const std::vector<int>& lengths : kSteps) {
    const Step step = step_of(rig, lengths);
    rig->forward(step);
    ASSERT_TRUE(matches(rig.read(values), error, [&](size_t index) {
      const auto given = std::span(table).subspan(size_t{1} * step.tokens[index] * width, width);
      const Value minus_mean = rounded({-std::accumulate(given.begin(), given.end(), 0.0) / width}, error);
      Row row = exact(given);
      for (Value& value : row) value = value + minus_mean;
      row = normalize(row, norm);
      for (int col = 0; col < width; ++col) row[col] = rounded(row[col], error) + Value{bias[col]};
      return row;
    }));
  }
}

TEST_P(Ops, LayerNorm) {
  for (const int width : {384, 1024, 75, 5}) {
    run_case(std::to_string(width), [&] { check_layer_norm(target(), width); });
  }
}

double pooled(Pooling kind, const std::vector<double>& column) {
  if (kind == Pooling::mean) {
    return std::accumulate(column.begin(), column.end(), 0.0) / static_cast<double>(column.size());
  }
  if (kind == Pooling::max) return std::ranges::max(column);
  return kind == Pooling::first ? column.front() : column.back();
}

void check_pooling(const Target& target, Pooling kind, int width) {
  Rig rig(target, kMaxRows);
  const Feed input = rig.random_feed(width);
  rig.add(PoolOp{input.buffer, width, kind});
  for (const std::vector<int>& lengths : kSteps) {
    Step step = step_of(rig, lengths);
    // A prompt's earlier chunks have no output.
    const size_t skipped = lengths.front() == 17 ? 1 : 0;
    step.output_rows.erase(step.output_rows.begin(), step.output_rows.begin() + static_cast<ptrdiff_t>(skipped));
    rig->forward(step);
    const Results given = rig.read(input);
    const std::span<const float> results = rig.sample({std::vector<SamplingRow>(step.output_rows.size())}).pooled;
    ASSERT_EQ(results.size(), step.output_rows.size() * width);
    for (size_t at = 0; at < results.size(); ++at) {
      const StepSequence& sequence = step.sequences[skipped + at / width];
      std::vector<double> column(sequence.rows);
      for (int row = 0; row < sequence.rows; ++row) column[row] = given[sequence.first_row + row][at % width];
      ASSERT_NEAR(results[at], pooled(kind, column), kind == Pooling::mean ? 2e-6 : 0);
    }
  }
  Step poisoned = step_of(rig, {3});
  poisoned.tokens[kind == Pooling::last ? 2 : 0] = Rig::kPoisonToken;
  rig->forward(poisoned);
  EXPECT_TRUE(std::isnan(rig.sample({{SamplingRow()}}).pooled[0]));
}

TEST_P(Ops, Pooling) {
  for (const Pooling kind : {Pooling::first, Pooling::last, Pooling::mean, Pooling::max}) {
    for (const int width : {1, 387}) {
      run_case(fmt::format("{} of {}", static_cast<int>(kind), width), [&] { check_pooling(target(), kind, width); });
    }
  }
}

}  // namespace
}  // namespace nibble::testing
