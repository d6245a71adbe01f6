#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "backend/rig.h"
#include "backend/schedules.h"

namespace nibble::testing {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// RecurrentMath, a token at a time.
struct PlainRecurrent {
  RecurrentMath math;
  std::vector<float> filters = random_floats(int64_t{math.taps} * math.channels(), 1, 0.5F);
  std::vector<float> filter_bias = random_floats(math.delta() ? 0 : math.channels(), 2);
  std::vector<float> log_rates = random_floats(math.value_heads, 3, 1.5F, -3);  // memories of a token to hundreds
  std::vector<float> step_bias = random_floats(math.value_heads, 4);
  std::vector<float> skips = random_floats(math.delta() ? 0 : math.value_heads, 5);
  std::optional<PlainNorm> norm = math.delta() ? std::optional(random_norm(math.value_dim, 6)) : std::nullopt;

  struct State {
    int length = 0;
    std::vector<std::vector<double>> inputs;  // the latest few
    std::vector<double> values;               // [head][column][row]
    std::vector<double> ages;     // for each head, how many roundings of its decay are still in those values
    std::vector<double> squares;  // of the terms that each value is a sum of, whose errors it has
  };

  // Puts a row that is ordered by key head in the usual order, given the widths of one key head's parts.
  std::vector<double> unfuse(std::span<const float> row, const std::vector<int>& parts) const {
    if (!math.by_key_head) return {row.begin(), row.end()};
    const int all = std::accumulate(parts.begin(), parts.end(), 0);
    std::vector<double> result;
    for (int first = 0; const int width : parts) {
      for (int at = 0; at < math.key_heads * width; ++at) result.push_back(row[at / width * all + first + at % width]);
      first += width;
    }
    return result;
  }

  std::vector<double> convolve(const State& state) const {
    std::vector<double> mixed(math.channels());
    for (int channel = 0; channel < math.channels(); ++channel) {
      double sum = filter_bias.empty() ? 0 : filter_bias[channel];
      for (int tap = math.taps; const auto& input : state.inputs) {
        sum += filters[--tap * math.channels() + channel] * input[channel];
      }
      mixed[channel] = sum * sigmoid(sum);
    }
    for (int head = 0; head < 2 * math.key_heads && math.delta(); ++head) {
      const std::span own = std::span(mixed).subspan(size_t{1} * head * math.key_dim, math.key_dim);
      const double length = std::sqrt(std::inner_product(own.begin(), own.end(), own.begin(), 1e-6));
      for (double& value : own) value /= head < math.key_heads ? length * std::sqrt(math.key_dim) : length;
    }
    return mixed;
  }

  Row advance(std::span<const float> projected, std::span<const float> raw_gates, const Rounding& rounding,
              State& state) const {
    const int values = math.ratio() * math.value_dim;
    state.inputs.insert(state.inputs.begin(), unfuse(projected, {math.key_dim, math.key_dim, values, values}));
    state.inputs.resize(std::min(++state.length, math.taps));
    state.values.resize(size_t{1} * math.value_width() * math.key_dim);
    state.squares.resize(state.values.size());
    state.ages.resize(math.value_heads);
    const std::vector<double> gates = unfuse(raw_gates, {math.ratio(), math.ratio()});
    const std::vector<double> mixed = convolve(state);
    Row results;
    for (int head = 0; head < math.value_heads; ++head) {
      const double softplus =
          std::log1p(std::exp(gates[math.gates_width() - math.value_heads + head] + step_bias[head]));
      const double step = std::clamp<double>(softplus, math.min_step, math.max_step);
      const double decay = std::exp(-std::exp(log_rates[head]) * step);
      const double strength = math.delta() ? sigmoid(gates[head]) : step;
      const double* q = &mixed[size_t{1} * (head / math.ratio()) * math.key_dim];
      const double age = state.ages[head] = decay * state.ages[head] + 1;
      Row ys;
      for (int at = head * math.value_dim; at < (head + 1) * math.value_dim; ++at) {
        const double v = mixed[2 * math.key_width() + at];
        const size_t first = size_t{1} * at * math.key_dim;
        const Value y = advance_column(q, v, decay, strength, &state.values[first], &state.squares[first]);
        const double skipped = skips.empty() ? 0 : skips[head] * v;
        // Each term is rounded about eight times on its way. Tokens recur, so the errors of their decays add up.
        const double error = std::hypot(std::sqrt(8) * rounding.operand, age * 0x1p-24);
        ys.push_back({y.mean + skipped, (y.variance + skipped * skipped) * error * error / 3});
      }
      for (const Value y : normalize(ys, norm)) {
        const double z = state.inputs[0][math.channels() + results.size()];
        results.push_back(y * Value{sigmoid(z) * (math.sigmoid_gate ? 1 : z)});
      }
    }
    return results;
  }

  // Gives y, and the sum of the squares of its terms. The convolution may cancel, so v counts as a little larger.
  Value advance_column(const double* q, double v, double decay, double strength, double* column,
                       double* squares) const {
    const double* k = q + math.key_width();
    double update = v;
    double update_squares = v * v + 1e-3;
    for (int row = 0; row < math.key_dim && math.delta(); ++row) {
      update -= decay * column[row] * k[row];
      update_squares += column[row] * column[row] * k[row] * k[row];
    }
    Value y;
    for (int row = 0; row < math.key_dim; ++row) {
      column[row] = decay * column[row] + k[row] * strength * update;
      squares[row] = decay * decay * squares[row] + k[row] * k[row] * strength * strength * update_squares;
      y.mean += q[row] * column[row];
      y.variance += q[row] * q[row] * (squares[row] + column[row] * column[row]);
    }
    return y;
  }
};

// States move between pages, and each step is followed by one that resumes from its snapshots and replays its ends.
class RecurrentRun {
 public:
  RecurrentRun(const Target& target, const RecurrentMath& math, const Schedule& schedule)
      : rounding_(target.rounding()),
        layer_{math},
        sequences_(lengths_of(schedule).size()),
        rig_(target, most_rows(schedule) + 4 * static_cast<int>(sequences_.size())) {
    const int states = kStatesEach * static_cast<int>(sequences_.size());
    state_pages_ = rig_.states(StateLayout(math), kFirstBlock, states);
    pages_ = shuffled(states * state_pages_, 1);
    rig_.limits().cache_groups = 1 + kStateTables;
    rig_.limits().table_entries = 2 * std::ssize(pages_);
    projected_ = rig_.narrow_feed(math.projected_width());
    gates_ = rig_.random_feed(math.gates_width());
    op_ = {projected_.buffer,
           gates_.buffer,
           math,
           rig_.load(layer_.filters),
           rig_.load(layer_.filter_bias),
           rig_.load(layer_.log_rates),
           rig_.load(layer_.step_bias),
           rig_.load(layer_.skips),
           rig_.load(layer_.norm),
           kFirstBlock,
           rig_.buffer(math.value_width(), false)};
    rig_.add(op_);
    for (int state = 0; state < states; ++state) {
      Step step;
      place(step, std::vector(kMaxTaps, Rig::kPoisonToken), 0, {state, state, state});
      rig_->forward(step);
    }
  }

  void check(const std::vector<Chunk>& chunks) {
    Step step;
    for (const Chunk& chunk : chunks) {
      Sequence& sequence = sequences_[chunk.sequence];
      const int length = sequence.state.length;
      const int before = kStatesEach * chunk.sequence + sequence.place;
      if (length % 3 == 1) sequence.place ^= 1;
      place(step, rig_.random_step(chunk.rows).tokens, length,
            {before, before ^ (length % 3 == 1 ? 1 : 0), kStatesEach * chunk.sequence + 2});
      const int snapshot_end = (length / kPageTokens + 1 + chunk.rows / 40) * kPageTokens;
      step.sequences.back().drafts = chunk.drafts;
      if (snapshot_end <= step.sequences.back().kept_end()) step.sequences.back().snapshot_end = snapshot_end;
    }
    std::vector<Row> wanted;
    run(step, [&](size_t index, const auto& advance) {
      Sequence& sequence = sequences_[chunks[index].sequence];
      const int kept_end = step.sequences[index].kept_end();
      if (sequence.state.length == kept_end) return wanted.push_back(advance(sequence.drafting));
      wanted.push_back(sequence.last = advance(sequence.state));
      if (sequence.state.length == kept_end) sequence.drafting = sequence.state;
      if (sequence.state.length == step.sequences[index].snapshot_end) sequence.snapshot = sequence.state;
    });
    ASSERT_TRUE(results_match(wanted));
    resume(chunks, step);
  }

 private:
  static constexpr int kFirstBlock = 5;
  static constexpr int kStatesEach = 4;  // two of its own, a snapshot, and one for what resumes from those

  struct Sequence {
    PlainRecurrent::State state;
    PlainRecurrent::State snapshot;
    PlainRecurrent::State drafting;
    int place = 0;
    Row last;
  };

  void resume(const std::vector<Chunk>& chunks, const Step& earlier) {
    Step step;
    for (size_t index = 0; index < chunks.size(); ++index) {
      const StepSequence& placed = earlier.sequences[index];
      const int first = kStatesEach * chunks[index].sequence;
      if (placed.snapshot_end != 0) {
        place(step, rig_.random_step(1 + placed.rows % 4).tokens, placed.snapshot_end, {first + 2, first + 3, 0});
        continue;
      }
      const int end = placed.kept_end();
      place(step, {&earlier.tokens[placed.first_row + placed.rows - placed.drafts - 1], 1}, end - 1,
            {first + sequences_[chunks[index].sequence].place, first + 3, 0});
      step.sequences.back().absorbed = end;
    }
    std::vector<Row> wanted;
    run(step, [&](size_t index, const auto& advance) {
      Sequence& sequence = sequences_[chunks[index].sequence];
      wanted.push_back(earlier.sequences[index].snapshot_end != 0 ? advance(sequence.snapshot) : sequence.last);
    });
    ASSERT_TRUE(results_match(wanted)) << "after resuming";
  }

  void place(Step& step, std::span<const int32_t> tokens, int position, std::array<int, kStateTables> states) const {
    step.add_sequence(tokens, position);
    step.add_table(0, {});
    for (const int state : states) {
      step.add_table(0, std::span(pages_).subspan(size_t{1} * state * state_pages_, state_pages_));
    }
  }

  // Calls visit(sequence, advance) for each row.
  template <class Visit>
  void run(const Step& step, const Visit& visit) {
    rig_->forward(step);
    const Results projected = rig_.read(projected_);
    const Results gates = rig_.read(gates_);
    for (size_t index = 0, row = 0; index < step.sequences.size(); ++index) {
      for (int token = 0; token < step.sequences[index].rows; ++token, ++row) {
        visit(index, [&](PlainRecurrent::State& state) {
          return layer_.advance(projected[row], gates[row], rounding_, state);
        });
      }
    }
  }

  ::testing::AssertionResult results_match(const std::vector<Row>& wanted) {
    return matches(rig_.read(op_.output, op_.math.value_width()), rounding_.storage,
                   [&](size_t row) { return wanted[row]; });
  }

  Rounding rounding_;
  PlainRecurrent layer_;
  std::vector<Sequence> sequences_;
  Rig rig_;
  int state_pages_ = 0;
  std::vector<int32_t> pages_;
  Feed projected_;
  Feed gates_;
  RecurrentOp op_;
};

void check_recurrent(const Target& target, const char* name, const RecurrentMath& math,
                     const Schedule& schedule = mixed_schedule()) {
  run_case(
      fmt::format("{}, {}/{} heads of {}x{}", name, math.value_heads, math.key_heads, math.key_dim, math.value_dim),
      [&] {
        RecurrentRun run(target, math, schedule);
        for (size_t step = 0; step < schedule.size(); ++step) {
          ASSERT_NO_FATAL_FAILURE(run.check(schedule[step])) << "at step " << step;
        }
      });
}

constexpr Recurrence kDelta = Recurrence::delta_rule;
constexpr Recurrence kMamba = Recurrence::mamba2;

TEST_P(Ops, RecurrentShapes) {
  check_recurrent(target(), "delta", {kDelta, 2, 4, 32, 16, 4});
  check_recurrent(target(), "delta, by key head, sigmoid", {kDelta, 2, 6, 20, 38, 3, true, true});
  check_recurrent(target(), "delta, widest", {kDelta, 1, 1, kMaxStateKeyDim, kMaxStateValueDim, 1});
  check_recurrent(target(), "mamba", {kMamba, 2, 4, 16, 16, 4});
  check_recurrent(target(), "mamba, one group, limited steps", {kMamba, 1, 19, 7, 6, 2, false, false, 0.3F, 1.2F});
}

// Enough that a GPU's blocks each take two, three and four heads.
TEST_P(Ops, RecurrentCrowds) {
  check_recurrent(target(), "two heads of a key", {kDelta, 2, 4, 32, 16, 4}, crowded_schedule(70));
  check_recurrent(target(), "six, by key head", {kDelta, 1, 6, 20, 38, 3, true, true}, crowded_schedule(70));
  check_recurrent(target(), "mamba", {kMamba, 1, 8, 16, 16, 4}, crowded_schedule(70));
  if (!target().gpu()) return;
  check_recurrent(target(), "Qwen3.5", {kDelta, 2, 4, 128, 128, 4}, crowded_schedule(70));
  check_recurrent(target(), "widest", {kDelta, 1, 4, kMaxStateKeyDim, kMaxStateValueDim, 1}, crowded_schedule(70));
}

TEST_P(Ops, RecurrentLongContext) {
  for (const Recurrence kind : {kDelta, kMamba}) {
    check_recurrent(target(), "long", {kind, 2, 6, 16, 16, 4}, long_schedule(2500));
  }
}

// A CPU takes heads one at a time, so a few show as much as all.
TEST_P(Ops, RecurrentOfQwen35AndNemotron) {
  const Schedule schedule = target().gpu() ? mixed_schedule() : long_schedule(70);
  const int groups = target().gpu() ? 8 : 1;
  check_recurrent(target(), "Qwen3.5 27B", {kDelta, 2 * groups, 6 * groups, 128, 128, 4}, schedule);
  check_recurrent(target(), "Nemotron 3 Nano", {kMamba, groups, 8 * groups, 128, 64, 4}, schedule);
}

}  // namespace
}  // namespace nibble::testing
