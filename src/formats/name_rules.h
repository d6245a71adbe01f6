#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/pattern.h"

namespace nibble {

// Maps module names to numbers by the rules of a config. An exact name beats a pattern, and the first pattern wins.
class NameRules {
 public:
  // All the matching that one model may cause, so that slow expressions end in an error.
  static constexpr double kMaxSeconds = 5;

  void add_name(std::string name, int value = 0);
  void add_regex(std::string expression, int value = 0);  // anchored at the start only
  void add_glob(std::string_view glob, int value = 0);    // over the whole name; "re:" starts a regex instead
  void add_substring(std::string_view part, int value = 0);

  std::optional<int> find(const std::string& name) const;
  bool matches(const std::string& name) const { return find(name).has_value(); }

 private:
  std::unordered_map<std::string, int> names_;
  std::vector<std::pair<Pattern, int>> patterns_;
  mutable double seconds_spent_ = 0;
  mutable std::string failure_;
};

}  // namespace nibble
