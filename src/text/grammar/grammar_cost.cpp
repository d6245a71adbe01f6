#include "text/grammar/grammar_cost.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "text/grammar/lexer.h"

namespace nibble {
namespace {

bool is_among(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }
bool is_lark_name(std::string_view symbol) { return is_name_character(symbol[0], Notation::lark); }

bool is_terminal_name(std::string_view name) {
  return is_lark_name(name) && std::ranges::none_of(name, [](char c) { return c >= 'a' && c <= 'z'; });
}

// An upper bound, which counts quantifiers, anchors and empty branches, and escapes that could hide them from us.
double optional_parts(std::string_view pattern) {
  double count = 0;
  for (size_t i = 1; i < pattern.size(); ++i) {
    const bool empty_branch = is_among(pattern[i - 1], "(|") && is_among(pattern[i], "|)");
    count += is_among(pattern[i], "*+?{$") || empty_branch || pattern.substr(i).starts_with("u00") ? 1 : 0;
  }
  return count;
}

// A definition that llguidance compiles to one regular expression.
struct Expression {
  double parts = 0;
  double depth = 0;  // of references, each of which costs as much as a part
  size_t open_references = 0;
  std::vector<Expression*> users;
};

class CostReader {
 public:
  // Gives the sum of the squares.
  double cost(std::string_view text) {
    for (std::string_view previous = ":"; true;) {
      const char* const gap = text.data();
      const std::string_view symbol = take_symbol(text, Notation::lark);
      if (symbol.empty()) return total_ + cost_of_expressions();
      const bool begins_line = contains({gap, symbol.data()}, "\n") || previous == ":" || previous == "{";
      const bool named = is_lark_name(symbol);
      // A rule with attributes, such as lazy, is one expression too.
      if (symbol == "%ignore" ||
          (named && begins_line && !is_terminal_name(symbol) && trim_left(text).starts_with('['))) {
        current_ = &expressions_[symbol];
      } else if (named && trim_left(text).starts_with(':')) {
        current_ = is_terminal_name(symbol) ? &expressions_[symbol] : nullptr;
      } else {
        add(symbol, previous);
      }
      previous = symbol;
    }
  }

 private:
  void add(std::string_view symbol, std::string_view previous) {
    if (current_ == nullptr) {
      // In a rule, a string may be a pattern in a JSON schema.
      const double parts = is_among(symbol[0], "\"/") ? optional_parts(symbol) : 0;
      total_ += parts * parts;
    } else if (is_terminal_name(symbol)) {
      expressions_[symbol].users.push_back(current_);
      ++current_->open_references;
    } else if (symbol[0] == '/') {
      current_->parts += optional_parts(symbol);
    } else if (is_among(symbol[0], "*+?{[~") || symbol == "\"\"" ||
               (is_among(previous[0], "(|") && is_among(symbol[0], "|)"))) {
      ++current_->parts;
    }
  }

  // Those in a cycle are left out, as llguidance refuses them.
  double cost_of_expressions() {
    std::vector<Expression*> ready;
    for (auto& [name, expression] : expressions_) {
      if (expression.open_references == 0) ready.push_back(&expression);
    }
    double sum = 0;
    for (size_t i = 0; i < ready.size(); ++i) {
      sum += std::pow(ready[i]->parts + ready[i]->depth, 2);
      for (Expression* user : ready[i]->users) {
        user->parts += ready[i]->parts;
        user->depth = std::max(user->depth, ready[i]->depth + 1);
        if (--user->open_references == 0) ready.push_back(user);
      }
    }
    return sum;
  }

  std::map<std::string_view, Expression> expressions_;
  Expression* current_ = nullptr;
  double total_ = 0;
};

}  // namespace

void check_grammar_cost(std::string_view lark) {
  if (CostReader().cost(lark) > kMaxOptionalParts * kMaxOptionalParts) {
    fail(
        "the schema or grammar is too costly to follow: its patterns amount to one with more than {} optional or "
        "repeated parts",
        kMaxOptionalParts);
  }
}

}  // namespace nibble
