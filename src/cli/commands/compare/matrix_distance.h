#pragma once

#include <string>
#include <vector>

#include "plan/load_plan.h"

namespace nibble {

struct MatrixDistance {
  std::string name;
  double error = 0;  // |quantized - original| / |original|, over a sample of rows
};

struct Distances {
  std::vector<MatrixDistance> all;  // furthest first
  double median = 0;                // of those that differ
  std::string caveat;               // why they say nothing of quality, if so
};

// Throws an Error unless the two have the same matrices.
Distances measure_distances(const LoadPlan& quantized, const LoadPlan& original);

}  // namespace nibble
