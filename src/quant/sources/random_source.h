#pragma once

#include <cstdint>
#include <vector>

#include "quant/matrix_source.h"

namespace nibble {

// A matrix of seeded random weights, sized so that it roughly keeps the magnitude of its input.
class RandomSource final : public MatrixSource {
 public:
  RandomSource(const Encoding& encoding, uint64_t seed, std::vector<int32_t> column_order = {});

  void read(int64_t first_row, int64_t rows, const RowBlock& block) const override;

 private:
  void fill_codes(uint64_t row_seed, std::byte* codes) const;
  void fill_scales(uint64_t row_seed, std::byte* scales) const;

  uint64_t seed_;
  float weight_size_;
};

}  // namespace nibble
