#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "quant/matrix_source.h"
#include "quant/matrix_values.h"

namespace nibble {

// Collapses a stored matrix into a kernel Encoding without changing any weight. It throws an Error that names the
// tensor when a scale is not finite or a zero point contradicts the config.
class Repacker final : public MatrixSource {
 public:
  Repacker(const QuantMatrix& matrix, int column_multiple);

  const MatrixValues& values() const { return values_; }

  void read(int64_t first_row, int64_t rows, const RowBlock& block) const override;
  const std::byte* in_place() const override;
  void release() const override;

 private:
  bool needs_zeros() const;
  void sort_columns_by_group(int column_multiple);
  void map_codes();

  bool codes_keep_their_bytes() const;
  void copy_codes(int64_t first_row, int64_t rows, std::byte* codes) const;
  void gather_codes(int64_t first_row, int64_t rows, std::byte* codes) const;
  void read_scales(int64_t first_row, int64_t rows, std::byte* scales) const;
  void read_zeros(int64_t first_row, int64_t rows, uint8_t* zeros) const;

  MatrixValues values_;
  std::vector<int32_t> stored_groups_;       // for each of the Encoding's groups
  std::array<uint8_t, 256> kernel_codes_{};  // for each stored field
};

// Reads all of a matrix, and also throws if a weight is not finite.
void verify_values(const QuantMatrix& matrix);

}  // namespace nibble
