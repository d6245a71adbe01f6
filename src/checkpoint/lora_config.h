#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/findings.h"
#include "base/pattern.h"
#include "checkpoint/config.h"

namespace nibble {

// PEFT's adapter_config.json. It gives only ranks and scales: the tensors say what is adapted.
class LoraConfig {
 public:
  // Each setting that is not implemented is a problem.
  LoraConfig(const Config& config, Findings& findings);

  // These take the name of a module or a parameter in the model that was trained.
  int rank(std::string_view name) const;
  float scale(std::string_view name) const;
  bool targets_parameter(std::string_view name) const;

  // Before 0.19, PEFT took every stack of experts to be [experts, inputs, outputs].
  bool assumes_inputs_first() const { return assumes_inputs_first_; }

 private:
  int rank_ = 0;
  double alpha_ = 0;
  bool rslora_ = false;
  bool assumes_inputs_first_ = false;
  std::vector<std::pair<Pattern, int>> ranks_;
  std::vector<std::pair<Pattern, double>> alphas_;
  std::vector<std::string> parameters_;
};

}  // namespace nibble
