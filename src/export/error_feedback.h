#pragma once

#include <span>
#include <vector>

#include "export/calibration.h"
#include "quant/rounder.h"

namespace nibble {

// GPTQ (Frantar et al., 2022): columns are rounded one by one, and those that remain make up for each one's error, as
// far as their inputs are correlated. The largest inputs go first, while most columns can still help. Groups keep their
// places, so the result needs no column order.
class ErrorFeedback {
 public:
  // Takes the products, which then become its factor.
  explicit ErrorFeedback(InputMoments& moments);

  // `weights` [rows, size] are used up. `scales` are [rows, groups].
  void encode(std::span<float> weights, const Rounder& rounder, std::span<const GroupScale> scales, int64_t group,
              std::span<uint8_t> codes, ThreadPool& pool) const;

 private:
  int size_;
  std::vector<int> order_;
  std::vector<float> factor_;  // upper triangular, of the inverse Hessian in that order
};

}  // namespace nibble
