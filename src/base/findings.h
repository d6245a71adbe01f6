#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/error.h"

namespace nibble {

struct Finding {
  std::string message;  // of the first case, safe to print
  int64_t count = 1;

  std::string text() const;
};

// Messages that differ only in their numbers are folded into one.
class FindingList {
 public:
  void add(std::string_view message) { add(message, message); }
  // Folds by `kind` instead.
  void add(std::string_view message, std::string_view kind);
  const std::vector<Finding>& items() const { return items_; }

 private:
  std::vector<Finding> items_;
  std::unordered_map<std::string, size_t> index_of_kind_;
};

// What is wrong with a model, and what is only worth knowing, gathered so that the user hears all of it at once.
struct Findings {
  FindingList problems;
  FindingList notes;

  bool ok() const { return problems.items().empty(); }

  // Runs `action`, and keeps an Error from it as a problem. Returns whether there was none.
  template <class Action>
  bool attempt(const Action& action) {
    try {
      action();
      return true;
    } catch (const Error& error) {
      problems.add(error.what());
      return false;
    }
  }

  // Throws one Error with a line for each problem.
  void throw_problems() const;
};

}  // namespace nibble
