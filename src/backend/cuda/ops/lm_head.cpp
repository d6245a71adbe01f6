#include "backend/cuda/ops/lm_head.h"

#include <array>

#include "base/error.h"

namespace nibble::cuda {

LmHead::LmHead(Gpu& gpu, Matmul& matmul, int most_rows, int64_t logit_bytes)
    : gpu_(gpu),
      matmul_(matmul),
      most_rows_(most_rows),
      logit_bytes_(logit_bytes),
      logits_(gpu.allocate(logit_bytes)),
      so_far_(reinterpret_cast<BestSoFar*>(gpu.allocate_zeros(most_rows * int64_t{sizeof(BestSoFar)}))),
      best_(allocate_pinned(most_rows * int64_t{sizeof(BestToken)})) {}

void LmHead::run(const LogitsOp& op, const UploadedStep& step) {
  if (step.outputs == 0) return;
  const Operand& head = on_gpu(op.head);
  vocab_ = head.output_width;
  if (step.outputs > most_rows_ || int64_t{step.outputs} * vocab_ * 4 > logit_bytes_) {
    fail("{} rows of {} logits are more than the GPU was prepared for", step.outputs, vocab_);
  }
  TokenSearch best = search();
  best.cap = op.cap;
  const ProductInput input{.rows = rows_of(op.input), .norm = view_of(op.norm), .row_map = step.output_rows};
  matmul_.side_by_side({input, {best.logits}, step.outputs}, std::array{&head});
  find_best(gpu_.launcher(), best, step.outputs);
}

void LmHead::draw(const TokenDraw* draws, int rows) {
  TokenSearch drawn = search();
  drawn.draws = draws;
  draw_tokens(gpu_.launcher(), drawn, rows);
}

TokenSearch LmHead::search() const {
  return {.logits = {logits_, vocab_, true},
          .vocab = vocab_,
          .so_far = so_far_,
          .best = reinterpret_cast<BestToken*>(best_.get())};
}

std::span<const BestToken> LmHead::best_tokens(size_t rows) {
  gpu_.wait();
  return {reinterpret_cast<const BestToken*>(best_.get()), rows};
}

std::span<const float> LmHead::all_logits(size_t rows) {
  const size_t count = rows * vocab_;
  if (count > host_logit_count_) {
    // Pinning is slow, so it is done ahead of need.
    const int64_t bytes = std::min(static_cast<int64_t>(2 * count * sizeof(float)), logit_bytes_);
    host_logits_ = allocate_pinned(bytes);
    host_logit_count_ = bytes / sizeof(float);
  }
  if (count != 0) {
    check(cudaMemcpyAsync(host_logits_.get(), logits_, count * sizeof(float), cudaMemcpyDeviceToHost, gpu_.stream()),
          "copying logits");
  }
  gpu_.wait();
  return {reinterpret_cast<const float*>(host_logits_.get()), count};
}

}  // namespace nibble::cuda
