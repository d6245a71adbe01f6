#pragma once

#include "backend/cpu/kernels/slab.h"

// The few activations that integer products take in float32.
namespace nibble::cpu::NIBBLE_ISA {

// An outlier is this many times a row's mean size. In SmolLM2 one value in 400 is, and setting those aside cuts the
// divergence from float32 fivefold, which is more than blocks of 32 would.
inline constexpr float kOutlierRatio = 12;

NIBBLE_INLINE Ints load_size_bits(const float* values) { return load<Ints>(values) & 0x7FFFFFFF; }
NIBBLE_INLINE Floats load_sizes(const float* values) { return bits_as<Floats>(load_size_bits(values)); }

// Compared as integers, NaN is the largest size, so it reaches the block's scale and from there the product.
NIBBLE_INLINE float largest_size(const float* values, int count) {
  Ints sizes{};
  for (int col = 0; col < count; col += kLanes) sizes = larger(sizes, load_size_bits(values + col));
  return bits_as<float>(largest_lane(sizes));
}

class OutlierList {
 public:
  OutlierList(const float* row, const InputForm& form, std::byte* list) : row_(row), end_(list) {
    if (form.outliers == 0) return;
    store(end_, Outlier{-1, 0});
    Floats total{};
    for (int64_t col = 0; col < form.cols; col += kLanes) total += load_sizes(row + col);
    threshold_ = larger(1e-30F, sum_of_lanes(total) * kOutlierRatio / static_cast<float>(form.cols));
    while (count_outliers(form.cols) >= form.outliers) threshold_ *= 1.5F;
  }

  float threshold() const { return threshold_; }

  // Lists the outliers in a part of the row, and copies that part with zeros in their places.
  void take(const float* values, int count, float* others) {
    for (int col = 0; col < count; col += kLanes) {
      store(others + col, load_sizes(values + col) > threshold_ ? Floats{} : load<Floats>(values + col));
      if (largest_size(values + col, kLanes) <= threshold_) continue;
      for (int at = col; at < col + kLanes; ++at) {
        store(end_, Outlier{static_cast<int32_t>(values + at - row_), values[at]});
        end_ += __builtin_fabsf(values[at]) > threshold_ ? sizeof(Outlier) : 0;
      }
    }
    store(end_, Outlier{-1, 0});
  }

 private:
  int count_outliers(int64_t cols) const {
    Ints counts{};
    for (int64_t col = 0; col < cols; col += kLanes) counts -= load_sizes(row_ + col) > threshold_;
    return sum_of_lanes(counts);
  }

  const float* row_;
  std::byte* end_;
  float threshold_ = __builtin_inff();
};

template <CodeKind Kind>
void add_listed(const Weights& weights, const std::byte* slab, const std::byte* list, float* products) {
  constexpr float kMiddle = middle_code(Kind);
  const auto group_size = static_cast<unsigned>(weights.group);
  for (auto outlier = load<Outlier>(list); outlier.col >= 0; outlier = load<Outlier>(list += sizeof(Outlier))) {
    const std::byte* group = slab + outlier.col / group_size * weights.group_bytes;
    const unsigned col = outlier.col % group_size;
    const float value = outlier.value * weights.global_scale;
    NIBBLE_UNROLL
    for (int row = 0; row < kSlabRows; row += kLanes) {
      Floats code = load_codes<Kind>(group + weights.codes_offset, col, row, weights.table);
      if constexpr (Kind != CodeKind::fp4) {
        code -= weights.has_zeros ? to_floats(load_u8(group + weights.zeros_offset + row)) : splat(kMiddle);
      }
      const Floats scale = load_scales(weights.scales, group, row) * value;
      store(products + row, multiply_add(code, scale, load<Floats>(products + row)));
    }
  }
}

// Adds one token's outliers to its products.
NIBBLE_INLINE void add_outliers(const Weights& weights, int64_t slab, const std::byte* list, float* products) {
  if (load<Outlier>(list).col < 0) return;
  auto* add = add_listed<CodeKind::int4>;
  if (weights.codes == CodeKind::int8) add = add_listed<CodeKind::int8>;
  if (weights.codes == CodeKind::fp4) add = add_listed<CodeKind::fp4>;
  add(weights, weights.data + slab * weights.slab_bytes, list, products);
}

}  // namespace nibble::cpu::NIBBLE_ISA
