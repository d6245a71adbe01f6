#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/range.h"
#include "quant/plane.h"

namespace nibble {

// Numbers that take work to make, which planning must not do.
using DeferredFloats = std::function<std::shared_ptr<const std::vector<float>>()>;

inline constexpr int64_t kWholeAxis = int64_t{1} << 40;

// The rows or the columns of a matrix, as a view of the stored ones.
struct Axis {
  int64_t count = 0;
  int64_t first = 0;
  int64_t step = 1;
  int64_t block = kWholeAxis;  // stored indices that share a scale

  // A rotation at run time, as in Rotation. The view always spans whole runs.
  int rotation_size = 0;
  DeferredFloats rotation_matrix;  // empty for Walsh-Hadamard
  int64_t before = 0;
  int64_t after = 0;

  int64_t stored(int64_t index) const { return first + index * step; }
  // What the rest of the model sees of it.
  int64_t width() const { return count - before - after; }
};

// The one description of a stored matrix, whoever produced it. It is made from headers and configs alone.
//
//   w[n, k] = (code[n, k] - zero[n / block, group(k)]) * scale[n / block, group(k)] * global scale
//
// An array that the matrix lacks is left out of the formula. Every plane is indexed by stored positions, so a view
// changes only the two axes, and scales, zero points and biases follow by construction.
struct QuantMatrix {
  Axis rows;  // outputs
  Axis cols;  // inputs
  Plane codes;
  Plane scales;
  Plane zeros;
  bool symmetric = false;      // the config promises that every zero point is the middle code
  DeferredFloats make_scales;  // if set, `scales` describes its result and has no data

  Plane column_groups;            // [indexed_inputs, 1], in place of k / block
  int64_t indexed_inputs = 0;     // all that are stored, whatever the view
  bool groups_reordered = false;  // the config says that they are not in order
  int64_t groups = 1;             // columns of the scale grid

  Plane global_scale;  // [1, 1]
  bool global_scale_divides = false;
  float fixed_scale = 1;  // a global scale that the format implies

  Plane table;          // [16, 1]
  Plane bias;           // [outputs, 1]
  Plane input_factors;  // [inputs, 1]

  bool quantized_input = false;  // the checkpoint was made for activations as narrow as its 8-bit codes

  bool dense() const { return !scales; }
  bool has_transforms() const { return input_factors || rows.rotation_size != 0 || cols.rotation_size != 0; }

  // Ranges count within width(). A step other than 1 takes every step-th row from range.first.
  QuantMatrix slice_rows(Range range, int64_t step = 1) const;
  QuantMatrix slice_cols(Range range) const;

  // As it is stored: "int3 g64", "nvfp4", "fp8 128x128 blocks".
  std::string describe() const;
};

}  // namespace nibble
