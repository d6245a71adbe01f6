#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "quant/matrix_source.h"
#include "quant/quant_matrix.h"
#include "quant/transforms.h"

namespace nibble {

// A QuantMatrix with its small arrays read and checked. Its plain decoder defines what the stored bits mean.
class MatrixValues {
 public:
  explicit MatrixValues(QuantMatrix matrix);

  const QuantMatrix& matrix() const { return matrix_; }
  float global_scale() const { return global_scale_; }
  const CodeTable& table() const { return table_; }

  // The column of the scale grid for a column of the view.
  int64_t group(int64_t col) const {
    return scattered_groups_.empty() ? matrix_.cols.stored(col) / matrix_.cols.block : scattered_groups_[col];
  }
  // Whether the groups are other than consecutive runs of columns.
  bool scattered() const { return !scattered_groups_.empty(); }

  // Over the whole axes, and before the transforms.
  float weight(int64_t row, int64_t col) const;
  std::vector<float> decode() const;

  std::vector<float> bias() const;  // empty if it is absent or all zeros
  Transforms transforms() const;

 private:
  bool group_index_is_filled() const;
  void read_groups();

  QuantMatrix matrix_;
  std::shared_ptr<const std::vector<float>> made_scales_;
  std::vector<int32_t> scattered_groups_;
  float global_scale_ = 1;
  CodeTable table_{};
};

// A bias, a norm or the like. Throws an Error that names the tensor if a value is not finite.
std::vector<float> read_finite(const Plane& column, Range rows, int64_t step = 1);

}  // namespace nibble
