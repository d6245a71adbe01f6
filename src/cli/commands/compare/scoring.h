#pragma once

#include <cstdio>
#include <memory>
#include <vector>

#include "cli/commands/text_windows.h"

namespace nibble {

// One for each token of a text.
struct Scores {
  std::vector<double> surprises;
  // Against the original.
  std::vector<double> divergences;
  std::vector<double> agreements;
  std::vector<double> layer_errors;  // but these are for each layer: of its output, relative, at the median token
};

// Scores a text with one model after another. The original's logits wait in a temporary file, so that only one model is
// in memory at a time.
class Scoring {
 public:
  explicit Scoring(Windows windows) : windows_(std::move(windows)) {}

  // Before any candidate. The plans of both must keep their layers' outputs.
  Scores score_original(const LoadPlan& plan, const ModelOptions& options);
  Scores score_candidate(const LoadPlan& plan, const ModelOptions& options) { return score(plan, options, false); }

 private:
  Scores score(const LoadPlan& plan, const ModelOptions& options, bool original);

  Windows windows_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> logits_{nullptr, std::fclose};
  std::vector<float> layer_outputs_;  // for the first few tokens
};

}  // namespace nibble
