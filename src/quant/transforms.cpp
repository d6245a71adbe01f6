#include "quant/transforms.h"

#include <algorithm>
#include <cmath>

namespace nibble {
namespace {

void walsh_hadamard(std::span<float> run) {
  for (size_t half = 1; half < run.size(); half *= 2) {
    for (size_t start = 0; start < run.size(); start += 2 * half) {
      for (size_t low = start; low < start + half; ++low) {
        const float difference = run[low] - run[low + half];
        run[low] += run[low + half];
        run[low + half] = difference;
      }
    }
  }
  const float normalizer = 1 / std::sqrt(static_cast<float>(run.size()));
  for (float& value : run) value *= normalizer;
}

void multiply(const std::vector<float>& matrix, std::span<float> run) {
  std::vector<float> product(run.size());
  for (size_t row = 0; row < run.size(); ++row) {
    for (size_t col = 0; col < run.size(); ++col) product[col] += run[row] * matrix[row * run.size() + col];
  }
  std::ranges::copy(product, run.begin());
}

}  // namespace

void rotate(const Rotation& rotation, std::span<float> values) {
  if (!rotation) return;
  const auto size = static_cast<size_t>(rotation.size);
  for (size_t start = 0; start < values.size(); start += size) {
    if (rotation.matrix) {
      multiply(*rotation.matrix, values.subspan(start, size));
    } else {
      walsh_hadamard(values.subspan(start, size));
    }
  }
}

}  // namespace nibble
