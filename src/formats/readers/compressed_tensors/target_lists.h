#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/config.h"
#include "formats/module.h"
#include "formats/name_rules.h"

namespace nibble {

// compressed-tensors' way of picking modules: an exact name beats "re:" and a regex, which beats a class.
class TargetLists {
 public:
  TargetLists() = default;
  // Each list of targets stands for its own index.
  explicit TargetLists(const std::vector<Config>& lists);

  std::optional<int> find(const std::string& name, ModuleClass kind) const;

 private:
  NameRules rules_;
  std::optional<int> linear_;
  std::optional<int> embedding_;
};

}  // namespace nibble
