#include "quant/matrix_values.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace nibble {
namespace {

Rotation rotation_of(const Axis& axis) {
  return {axis.rotation_size, axis.rotation_matrix ? axis.rotation_matrix() : nullptr, axis.before, axis.after};
}

}  // namespace

std::vector<float> read_finite(const Plane& column, Range rows, int64_t step) {
  std::vector<float> values(rows.count);
  for (int64_t i = 0; i < rows.count; ++i) {
    values[i] = column.value(rows.first + i * step, 0);
    if (!std::isfinite(values[i])) {
      fail("{} holds the non-finite value {} at index {}. The export is damaged", column.name, values[i],
           rows.first + i * step);
    }
  }
  return values;
}

MatrixValues::MatrixValues(QuantMatrix matrix) : matrix_(std::move(matrix)), global_scale_(matrix_.fixed_scale) {
  if (matrix_.make_scales) {
    made_scales_ = matrix_.make_scales();
    matrix_.scales.data = reinterpret_cast<const std::byte*>(made_scales_->data());
  }
  if (matrix_.global_scale) {
    const float stored = read_finite(matrix_.global_scale, {0, 1}).front();
    global_scale_ *= matrix_.global_scale_divides ? 1 / stored : stored;
    if (!std::isfinite(global_scale_)) {
      fail("{} is {}, and dividing by it gives a non-finite scale. The export is damaged", matrix_.global_scale.name,
           stored);
    }
  }
  if (matrix_.table) std::ranges::copy(read_finite(matrix_.table, {0, std::ssize(table_)}), table_.begin());
  if (matrix_.column_groups && group_index_is_filled()) read_groups();
}

// The whole index is judged, as a rank's part of a sound one may lie in a single group.
bool MatrixValues::group_index_is_filled() const {
  const Plane& index = matrix_.column_groups;
  std::vector<int32_t> groups(matrix_.indexed_inputs);
  for (int64_t col = 0; col < std::ssize(groups); ++col) groups[col] = static_cast<int32_t>(index.field(col, 0));
  // compressed-tensors starts its index at -1, and reads that as the plain order. Other producers start at 0.
  if (std::ranges::count(groups, -1) == std::ssize(groups)) return false;
  if (std::ranges::count(groups, 0) == std::ssize(groups) && !matrix_.groups_reordered) return false;

  std::vector<bool> used(matrix_.groups);
  for (int64_t col = 0; col < std::ssize(groups); ++col) {
    if (groups[col] < 0 || groups[col] >= matrix_.groups) {
      fail("{} is out of range: it puts input {} in group {}, and the scales have {} groups. The export is damaged",
           index.name, col, groups[col], matrix_.groups);
    }
    used[groups[col]] = true;
  }
  if (const auto unused = std::find(used.begin(), used.end(), false); unused != used.end()) {
    fail(
        "{} was never filled in, or only in part: it puts no input in group {} of {}. The export has lost the order "
        "of the inputs",
        index.name, unused - used.begin(), matrix_.groups);
  }
  return true;
}

void MatrixValues::read_groups() {
  const Axis& cols = matrix_.cols;
  std::vector<int32_t> groups(cols.count);
  bool in_order = true;
  for (int64_t col = 0; col < cols.count; ++col) {
    groups[col] = static_cast<int32_t>(matrix_.column_groups.field(cols.stored(col), 0));
    in_order = in_order && groups[col] == group(col);
  }
  if (!in_order) scattered_groups_ = std::move(groups);
}

float MatrixValues::weight(int64_t row, int64_t col) const {
  const int64_t stored_row = matrix_.rows.stored(row);
  float value = matrix_.codes.value(stored_row, matrix_.cols.stored(col));
  if (matrix_.dense()) return value;
  const int64_t grid_row = stored_row / matrix_.rows.block;
  if (matrix_.table) value = table_[static_cast<size_t>(value)];
  if (matrix_.zeros) value -= matrix_.zeros.value(grid_row, group(col));
  return value * (matrix_.scales.value(grid_row, group(col)) * global_scale_);
}

std::vector<float> MatrixValues::decode() const {
  std::vector<float> weights;
  weights.reserve(matrix_.rows.count * matrix_.cols.count);
  for (int64_t row = 0; row < matrix_.rows.count; ++row) {
    for (int64_t col = 0; col < matrix_.cols.count; ++col) weights.push_back(weight(row, col));
  }
  return weights;
}

std::vector<float> MatrixValues::bias() const {
  if (!matrix_.bias) return {};
  std::vector<float> values = read_finite(matrix_.bias, {matrix_.rows.first, matrix_.rows.count}, matrix_.rows.step);
  if (std::ranges::count(values, 0.0F) == matrix_.rows.count) values.clear();
  return values;
}

Transforms MatrixValues::transforms() const {
  const Axis& cols = matrix_.cols;
  Transforms transforms{.input = rotation_of(cols), .output = rotation_of(matrix_.rows)};
  if (matrix_.input_factors) {
    transforms.input_factors = read_finite(matrix_.input_factors, {cols.stored(cols.before), cols.width()});
  }
  return transforms;
}

}  // namespace nibble
