#pragma once

#include <cstddef>
#include <vector>

#include "quant/matrix_source.h"
#include "quant/quant_matrix.h"

namespace nibble {

// A small matrix, decoded to bf16 or float32 with its transforms folded in. It is for products that run across the
// stored groups, which packed kernels cannot compute.
class DenseSource final : public MatrixSource {
 public:
  DenseSource(const QuantMatrix& matrix, const Encoding& encoding, bool transposed);

  void read(int64_t first_row, int64_t rows, const RowBlock& block) const override;

 private:
  std::vector<std::byte> codes_;
};

}  // namespace nibble
