#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

// Lark for arguments that a model writes as keys and values in its own markup, and not as a JSON object.
namespace nibble {

using Alternatives = std::vector<std::string>;

std::string one_of(const Alternatives& alternatives);

// The definitions of a grammar that is being written. Each method gives the name of one, which equal bodies share.
class LarkRules {
 public:
  std::string rule(std::string_view body) { return define("rule_", "", body); }
  std::string terminal(std::string_view body) { return define("TERMINAL_", "", body); }
  // A terminal that ends at its first match.
  std::string lazy(std::string_view body) { return define("lazy_", "[lazy]", body); }
  // Any text, up to and with the first `marker`.
  std::string text_until(std::string_view marker);

  const std::string& text() const { return text_; }

 private:
  std::string define(std::string_view prefix, std::string_view attributes, std::string_view body);

  std::map<std::string, std::string> names_;
  std::string text_;
};

// A string stands unescaped between two `quote`, or else up to `after_value`. With neither, it is JSON, as every other
// value is.
struct PairSyntax {
  std::string_view before_key;
  std::string_view after_key;  // in Lark, in which S is a little space
  std::string_view after_value;
  std::string_view joint;  // in Lark
  std::string_view quote;
  std::string_view padding;  // around a string, and no part of it
};

// The properties of `parameters`, in their order. Throws if it is not a plain object.
std::string pair_rules(Json parameters, const PairSyntax& syntax, LarkRules& rules);
// Any keys and values.
std::string free_pair_rules(const PairSyntax& syntax, LarkRules& rules);

}  // namespace nibble
