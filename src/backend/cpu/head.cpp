#include "backend/cpu/head.h"

#include <atomic>
#include <utility>

namespace nibble::cpu {

int64_t Head::scratch_bytes(const WorkShape& work) {
  return int64_t{work.limits.output_rows} * (work.vocab + work.hidden) * int64_t{sizeof(float)};
}

void Head::forget() {
  rows_ = 0;
  logits_ = nullptr;
  best_.clear();
}

void Head::start(const LogitsOp& op, std::span<const int32_t> output_rows) {
  forget();
  matrix_ = own(op.head);
  cap_ = op.cap;
  rows_ = static_cast<int>(output_rows.size());
  if (rows_ != 0) all_were_wanted_ = std::exchange(all_wanted_, false);
  const int64_t width = matrix_->input_width();
  auto* inputs = inputs_.fit<float>(rows_ * width);
  context_.for_each(rows_, width, [&](int64_t row, int) {
    context_.normalize(op.norm, row_of(op.input, output_rows[row]), width, 1, inputs + row * width);
  });
}

void Head::after_looking_up(const CpuMatrix& table, int64_t row) const {
  if (sketch_ && !all_wanted_ && &table == matrix_) sketch_->after_reading(table.weights, row);
}

std::span<const float> Head::all_logits() {
  if (rows_ == 0) return {};
  all_wanted_ = true;
  return {compute_all(), static_cast<size_t>(rows_ * matrix_->output_width())};
}

const float* Head::compute_all() {
  if (logits_ != nullptr) return logits_;
  float* logits = multiply(*matrix_);
  const int64_t count = rows_ * matrix_->output_width();
  constexpr int64_t kRun = 4096;
  if (cap_ != 0) {
    context_.for_each(ceil_div(count, kRun), kRun, [&](int64_t run, int) {
      context_.kernels.soft_cap(logits + run * kRun, std::min(kRun, count - run * kRun), cap_);
    });
  }
  return logits_ = logits;
}

std::span<const BestToken> Head::best_tokens() {
  if (rows_ == 0 || !best_.empty()) return best_;
  best_.resize(rows_);
  if (all_wanted_ || all_were_wanted_ || !find_best_by_sketch()) find_best(compute_all());
  return best_;
}

double Head::share_read() const {
  if (!sketch_ || logits_ != nullptr) return 1;
  return static_cast<double>(sketch_->matrix->weights.slab_bytes) / static_cast<double>(matrix_->weights.slab_bytes);
}

float* Head::multiply(const CpuMatrix& matrix) {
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

void Head::find_best(const float* logits) {
  const int64_t vocab = matrix_->output_width();
  context_.for_each(rows_, vocab, [&](int64_t row, int) {
    best_[row] = first_largest(context_.kernels, std::span(logits + row * vocab, vocab));
  });
}

bool Head::find_best_by_sketch() {
  if (!sketch_) sketch_ = make_sketch(context_, *matrix_);
  if (!sketch_) return false;
  const int64_t vocab = matrix_->output_width();
  const int64_t width = matrix_->input_width();
  const float* estimates = multiply(*sketch_->matrix);
  const auto* inputs = reinterpret_cast<const float*>(inputs_.data());
  std::atomic<bool> found = true;
  context_.pool.for_each(rows_, [&](int64_t row, int) {
    // Past this many, one pass over the whole head costs less.
    const int64_t most_candidates = vocab / 8 / rows_;
    const std::optional<BestToken> best = rescore(context_.kernels, *matrix_, *sketch_, inputs + row * width,
                                                  std::span(estimates + row * vocab, vocab), cap_, most_candidates);
    if (best) {
      best_[row] = *best;
    } else {
      found = false;
    }
  });
  return found;
}

}  // namespace nibble::cpu
