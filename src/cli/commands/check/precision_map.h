#pragma once

#include <string>
#include <vector>

#include "plan/load_plan.h"

namespace nibble {

struct PrecisionLine {
  std::string matrices;   // "experts"
  std::string precision;  // "layers 1-30 int4 g128; 31-39 int8 g128"
};

// How each matrix is stored, with like matrices and runs of layers folded.
std::vector<PrecisionLine> precision_map(const LoadPlan& plan);

// The same with nothing folded: a list with each matrix's layer, role, precision, bits and parameters. A head that
// is tied to the embedding has none of its own.
Json matrix_precisions(const LoadPlan& plan);

}  // namespace nibble
