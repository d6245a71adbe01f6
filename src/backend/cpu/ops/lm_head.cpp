#include "backend/cpu/ops/lm_head.h"

#include <numeric>
#include <utility>

namespace nibble::cpu {

LmHead::LmHead(const Context& context, Matmul& matmul, Communicator* comm)
    : context_(context),
      matmul_(matmul),
      comm_(comm),
      samplers_(context.pool.size(), Sampler(context.kernels, context.precision)),
      sketch_samplers_(context.pool.size(), SketchSampler(context.kernels)) {}

int64_t LmHead::scratch_bytes(const WorkShape& work, const StepLimits& limits) {
  const int joined = work.whole_vocab == work.vocab ? 0 : work.whole_vocab;
  return int64_t{limits.output_rows} * (work.vocab + joined + work.hidden) * int64_t{sizeof(float)};
}

void LmHead::run(const LogitsOp& op, std::span<const int32_t> output_rows) {
  op_ = op;
  matrix_ = context_.matrix(op.head);
  rows_ = static_cast<int>(output_rows.size());
  all_rows_.resize(rows_);
  std::iota(all_rows_.begin(), all_rows_.end(), 0);
  held_ = Results::nothing;
  const int64_t width = matrix_->input_width();
  auto* inputs = inputs_.fit<float>(rows_ * width);
  context_.for_each(rows_, width, [&](int64_t row, int) {
    context_.normalize(op.norm, context_.row(op.input, output_rows[row]), width, 1, inputs + row * width);
  });
}

StepOutput LmHead::sample(const Sampling& sampling) {
  if (sampling.rows.empty()) return {};
  best_.resize(rows_);
  logits_.resize(rows_);
  if (held_ != Results::logits) {
    const bool suits = std::ranges::all_of(sampling.rows, [&](const SamplingRow& row) { return may_use_sketch(row); });
    used_sketch_ = std::exchange(warm_, true) && suits ? find_sketch(sampling) : nullptr;
    compute_logits(used_sketch_ == nullptr ? all_rows_ : choose_by_sketch(*used_sketch_, sampling));
  }
  tokens_.clear();
  if (comm_ == nullptr) {
    for (const BestToken& best : best_) tokens_.push_back({best.token});
  } else {
    join_best();
    join_logits(sampling);
    if (comm_->rank() != 0) return {};
  }

  top_logprobs_.resize(sampling.top_logprobs());
  std::vector<int32_t> left;
  std::ranges::copy_if(all_rows_, std::back_inserter(left), [&](int32_t row) {
    return sampling.rows[row].needs_all_logits() && !logits_[row].empty() && tokens_[row].token != kNonFiniteLogits;
  });
  context_.for_each(std::ssize(left), op_.vocab, [&](int64_t index, int thread) {
    const int32_t row = left[index];
    tokens_[row] = samplers_[thread].sample(logits_[row], sampling, sampling.rows[row], top_logprobs_);
  });
  wanted_logits_.clear();
  for (int row = 0; row < rows_; ++row) {
    if (sampling.rows[row].wants_logits) {
      wanted_logits_.insert(wanted_logits_.end(), logits_[row].begin(), logits_[row].end());
    }
  }
  return {tokens_, top_logprobs_, wanted_logits_};
}

// On rank 0.
void LmHead::join_best() {
  std::vector<BestToken> joined = best_;
  for (BestToken& best : joined) best.token += best.token == kNonFiniteLogits ? 0 : op_.first_token;
  for (const Bytes& part : comm_->gather(std::as_bytes(std::span(joined)))) {
    for (int row = 0; row < rows_; ++row) {
      const auto theirs = load_unaligned<BestToken>(&part[row * sizeof(BestToken)]);
      if (joined[row].token == kNonFiniteLogits) continue;
      if (theirs.token == kNonFiniteLogits || theirs.logit > joined[row].logit) joined[row] = theirs;
    }
  }
  for (const BestToken& best : joined) tokens_.push_back({best.token});
}

// Only for the rows that need them.
void LmHead::join_logits(const Sampling& sampling) {
  const int64_t own = matrix_->output_width();
  for (int row = 0; row < rows_; ++row) {
    if (!sampling.rows[row].needs_all_logits()) continue;
    const std::span part_of_row(results_.data() + row * own * sizeof(float), own * sizeof(float));
    float* whole = joined_.fit<float>(int64_t{rows_} * op_.vocab) + int64_t{row} * op_.vocab;
    auto* end = reinterpret_cast<std::byte*>(whole);
    for (const Bytes& part : comm_->gather(part_of_row)) end = std::ranges::copy(part, end).out;
    logits_[row] = std::span(whole, op_.vocab);
  }
}

void LmHead::after_looking_up(const CpuMatrix& table, int64_t row) const {
  if (used_sketch_ != nullptr && &table == matrix_) used_sketch_->after_reading(table.weights, row);
}

double LmHead::share_read() const {
  if (used_sketch_ == nullptr) return 1;
  return static_cast<double>(used_sketch_->matrix->weights.slab_bytes) /
         static_cast<double>(matrix_->weights.slab_bytes);
}

// A rank knows nothing of the other ranks' tokens, so it can only find its best.
bool LmHead::may_use_sketch(const SamplingRow& row) const {
  if (!row.needs_all_logits()) return true;
  return comm_ == nullptr && row.logprobs == kAbsent && row.given_token == kAbsent && !row.wants_logits;
}

const Sketch* LmHead::find_sketch(const Sampling& sampling) {
  // Draws range over the whole vocabulary, so after one no row is cold.
  const bool draws = std::ranges::any_of(sampling.rows, [](const SamplingRow& row) { return row.temperature != 0; });
  std::optional<Sketch>& sketch = sketches_[matrix_];
  if (!sketch) sketch = make_sketch(context_, *matrix_, !draws);
  if (!sketch) return nullptr;
  if (draws) sketch->cold_rows = {};
  return &*sketch;
}

// Returns the rows for which it gave up.
std::vector<int32_t> LmHead::choose_by_sketch(const Sketch& sketch, const Sampling& sampling) {
  if (std::exchange(held_, Results::estimates) != Results::estimates) multiply(*sketch.matrix, all_rows_);
  const int64_t vocab = matrix_->output_width();
  const auto* inputs = reinterpret_cast<const float*>(inputs_.data());
  const auto* estimates = reinterpret_cast<const float*>(results_.data());
  // Past this many, a pass over the whole head costs less. Rows share its reading, but not its arithmetic.
  const int64_t most_rescored = vocab / 8 / std::min(rows_, 2);
  context_.pool.for_each(rows_, [&](int64_t row, int thread) {
    SketchedLogits logits(context_.kernels, *matrix_, sketch, inputs + row * matrix_->input_width(),
                          estimates + row * vocab, op_.cap, most_rescored);
    logits_[row] = {};
    best_[row] = sketch_samplers_[thread].choose(logits, sampling, sampling.rows[row]).value_or(BestToken{kAbsent});
  });
  std::vector<int32_t> left;
  std::ranges::copy_if(all_rows_, std::back_inserter(left), [&](int32_t row) { return best_[row].token == kAbsent; });
  return left;
}

float* LmHead::multiply(const CpuMatrix& matrix, std::span<const int32_t> rows) {
  const int64_t vocab = matrix.output_width();
  const auto count = static_cast<int>(rows.size());
  auto* results = results_.fit<float>(count * vocab);
  for (int first = 0; first < count; first += kMaxRows) {
    const Product product = {.input = {.data = reinterpret_cast<const float*>(inputs_.data()),
                                       .stride = matrix.input_width(),
                                       .count = std::min(kMaxRows, count - first),
                                       .picks = &rows[first]},
                             .matrix = &matrix,
                             .output = results + first * vocab,
                             .stride = vocab};
    matmul_.run({&product, 1});
  }
  return results;
}

void LmHead::compute_logits(std::span<const int32_t> rows) {
  if (rows.empty()) return;
  held_ = std::ssize(rows) == rows_ ? Results::logits : Results::nothing;
  float* logits = multiply(*matrix_, rows);
  const int64_t vocab = matrix_->output_width();
  const int64_t count = std::ssize(rows) * vocab;
  constexpr int64_t kRun = 4096;
  if (op_.cap != 0) {
    context_.for_each(ceil_div(count, kRun), kRun, [&](int64_t run, int) {
      context_.kernels.soft_cap(logits + run * kRun, std::min(kRun, count - run * kRun), op_.cap);
    });
  }
  context_.for_each(std::ssize(rows), vocab, [&](int64_t index, int) {
    logits_[rows[index]] = std::span(logits + index * vocab, vocab);
    best_[rows[index]] = first_largest(context_.kernels, logits_[rows[index]]);
  });
}

}  // namespace nibble::cpu
