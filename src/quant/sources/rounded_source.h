#pragma once

#include "quant/repacker.h"

namespace nibble {

// Of a matrix that is quantized at load, to int4, int8 or fp8.
Encoding rounded_encoding(int64_t rows, int64_t inputs, CodeKind codes, int column_multiple);

// Quantizes a dense matrix while it is read, by rounding to the nearest code (RTN).
class RoundedSource final : public MatrixSource {
 public:
  RoundedSource(const QuantMatrix& matrix, const Encoding& encoding);

  const MatrixValues& values() const { return stored_.values(); }

  void read(int64_t first_row, int64_t rows, const RowBlock& block) const override;
  void release() const override { stored_.release(); }

 private:
  Repacker stored_;
  std::string_view name_;
};

}  // namespace nibble
