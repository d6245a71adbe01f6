#include "export/error_feedback.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "export/blas.h"

namespace nibble {
namespace {

// Within a block, errors spread at once. The columns after it get them all in one product.
constexpr int kBlock = 128;

}  // namespace

ErrorFeedback::ErrorFeedback(InputMoments& moments)
    : size_(moments.size), order_(size_), factor_(moments.products.size()) {
  const std::vector<float> products = std::exchange(moments.products, {});
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, std::greater(), [&](int col) { return moments.squares[col]; });
  const double mean = std::reduce(moments.squares.begin(), moments.squares.end(), 1e-20) / size_;
  // Damping keeps a short text from being fitted too closely, and the Hessian invertible.
  for (const float damping : {0.01F, 0.1F, 1.0F}) {
    for (int64_t row = 0; row < size_; ++row) {
      for (int64_t col = row; col < size_; ++col) {
        const auto [low, high] = std::minmax(order_[row], order_[col]);
        factor_[row * size_ + col] =
            static_cast<float>(products[int64_t{low} * size_ + high] / mean) + (row == col ? damping : 0);
      }
    }
    if (std::isfinite(mean) && blas::factor_inverse(factor_.data(), size_)) return;
  }
  fail("the model's activations are not finite on that text. `nibble check --deep` finds any weights at fault");
}

void ErrorFeedback::encode(std::span<float> weights, const Rounder& rounder, std::span<const GroupScale> scales,
                           int64_t group, std::span<uint8_t> codes, ThreadPool& pool) const {
  const int64_t rows = std::ssize(weights) / size_;
  const int64_t groups = std::ssize(scales) / rows;
  pool.for_each(rows, [&](int64_t row, int /*thread*/) {
    const std::vector<float> unsorted(&weights[row * size_], &weights[row * size_] + size_);
    std::ranges::transform(order_, &weights[row * size_], [&](int col) { return unsorted[col]; });
  });
  std::vector<float> errors(rows * kBlock);
  for (int first = 0; first < size_; first += kBlock) {
    const int end = std::min(first + kBlock, size_);
    pool.for_each(rows, [&](int64_t row, int /*thread*/) {
      float* own = &weights[row * size_];
      for (int at = first; at < end; ++at) {
        const GroupScale& scale = scales[row * groups + order_[at] / group];
        uint8_t& code = codes[row * size_ + order_[at]];
        rounder.encode({own + at, 1}, scale, &code);
        const float* spread = &factor_[int64_t{at} * size_];
        const float error = errors[row * kBlock + at - first] = (own[at] - rounder.value(code, scale)) / spread[at];
        for (int later = at + 1; later < end; ++later) own[later] -= error * spread[later];
      }
    });
    if (end == size_) break;
    blas::subtract_product(static_cast<int>(rows), size_ - end, kBlock, errors.data(), kBlock,
                           &factor_[int64_t{first} * size_ + end], size_, &weights[end], size_);
  }
}

}  // namespace nibble
