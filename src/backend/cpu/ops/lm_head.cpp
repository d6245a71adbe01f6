#include "backend/cpu/ops/lm_head.h"

#include <atomic>
#include <utility>

namespace nibble::cpu {

LmHead::LmHead(const Context& context, Matmul& matmul, Communicator* comm)
    : context_(context), matmul_(matmul), comm_(comm), samplers_(context.pool.size(), Sampler(context.kernels)) {}

int64_t LmHead::scratch_bytes(const WorkShape& work, const StepLimits& limits) {
  const int joined = work.whole_vocab == work.vocab ? 0 : work.whole_vocab;
  return int64_t{limits.output_rows} * (work.vocab + joined + work.hidden) * int64_t{sizeof(float)};
}

void LmHead::run(const LogitsOp& op, std::span<const int32_t> output_rows) {
  op_ = op;
  matrix_ = context_.matrix(op.head);
  rows_ = static_cast<int>(output_rows.size());
  has_best_ = has_logits_ = false;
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
  const bool all_greedy = std::ranges::none_of(sampling.rows, &SamplingRow::needs_all_logits);
  if (!has_best_ || !(all_greedy || has_logits_)) {
    used_sketch_ = std::exchange(warm_, true) && all_greedy ? find_best_by_sketch() : nullptr;
    if (used_sketch_ == nullptr) compute_logits();
    if (comm_ != nullptr) join_best();
    has_best_ = true;
    has_logits_ = !all_greedy;
  }
  if (comm_ != nullptr) {
    join_logits(sampling);
    if (comm_->rank() != 0) return {};
  }

  tokens_.resize(rows_);
  top_logprobs_.resize(sampling.top_logprobs());
  context_.for_each(rows_, all_greedy ? 1 : op_.vocab, [&](int64_t index, int thread) {
    const SamplingRow& row = sampling.rows[index];
    tokens_[index] = {best_[index].token};
    if (best_[index].token == kNonFiniteLogits || !row.needs_all_logits()) return;
    tokens_[index] = samplers_[thread].sample(logits_[index], sampling, row, top_logprobs_);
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
  for (BestToken& best : best_) best.token += best.token == kNonFiniteLogits ? 0 : op_.first_token;
  for (const Bytes& part : comm_->gather(std::as_bytes(std::span(best_)))) {
    for (int row = 0; row < rows_; ++row) {
      const auto theirs = load_unaligned<BestToken>(&part[row * sizeof(BestToken)]);
      if (best_[row].token == kNonFiniteLogits) continue;
      if (theirs.token == kNonFiniteLogits || theirs.logit > best_[row].logit) best_[row] = theirs;
    }
  }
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

float* LmHead::multiply(const CpuMatrix& matrix) {
  const int64_t width = matrix.input_width();
  const int64_t vocab = matrix.output_width();
  const auto* inputs = reinterpret_cast<const float*>(inputs_.data());
  auto* results = results_.fit<float>(rows_ * vocab);
  for (int first = 0; first < rows_; first += kMaxRows) {
    const Product product = {.input = {inputs + first * width, width, std::min(kMaxRows, rows_ - first)},
                             .matrix = &matrix,
                             .output = results + first * vocab,
                             .stride = vocab};
    matmul_.run({&product, 1});
  }
  return results;
}

void LmHead::compute_logits() {
  float* logits = multiply(*matrix_);
  const int64_t vocab = matrix_->output_width();
  constexpr int64_t kRun = 4096;
  if (op_.cap != 0) {
    context_.for_each(ceil_div(rows_ * vocab, kRun), kRun, [&](int64_t run, int) {
      context_.kernels.soft_cap(logits + run * kRun, std::min(kRun, rows_ * vocab - run * kRun), op_.cap);
    });
  }
  context_.for_each(rows_, vocab, [&](int64_t row, int) {
    logits_[row] = std::span(logits + row * vocab, vocab);
    best_[row] = first_largest(context_.kernels, logits_[row]);
  });
}

// Null if that did not find them all.
const Sketch* LmHead::find_best_by_sketch() {
  std::optional<Sketch>& sketch = sketches_[matrix_];
  if (!sketch) sketch = make_sketch(context_, *matrix_);
  if (!sketch) return nullptr;
  const int64_t vocab = matrix_->output_width();
  const int64_t width = matrix_->input_width();
  const float* estimates = multiply(*sketch->matrix);
  const auto* inputs = reinterpret_cast<const float*>(inputs_.data());
  std::atomic<bool> found = true;
  context_.pool.for_each(rows_, [&](int64_t row, int) {
    // Past this many, one pass over the whole head costs less.
    const int64_t most_candidates = vocab / 8 / rows_;
    const std::optional<BestToken> best = rescore(context_.kernels, *matrix_, *sketch, inputs + row * width,
                                                  std::span(estimates + row * vocab, vocab), op_.cap, most_candidates);
    if (best) {
      best_[row] = *best;
    } else {
      found = false;
    }
  });
  return found ? &*sketch : nullptr;
}

}  // namespace nibble::cpu
