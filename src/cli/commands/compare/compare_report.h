#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands/compare/matrix_distance.h"
#include "cli/commands/compare/scoring.h"

namespace nibble {

struct ScoredModel {
  std::string name;
  int64_t bytes = 0;  // as stored, or once quantized at load
  int64_t parameters = 0;
  std::string variant;  // how it was run, as a model may be compared with itself
  Scores scores;
  Distances distances;
};

struct CompareReport {
  std::vector<ScoredModel> candidates;
  std::optional<ScoredModel> original;
};

std::string to_text(const CompareReport& report);
std::string to_json(const CompareReport& report);

}  // namespace nibble
