#include "text/grammar/gbnf.h"

#include <map>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "text/grammar/lexer.h"

namespace nibble {
namespace {

constexpr size_t kMaxOperatorsInTerminal = 64;  // keeps a large grammar within check_grammar_cost

bool is_name(std::string_view symbol) { return is_name_character(symbol[0], Notation::gbnf); }

struct Rule {
  size_t number = 0;
  std::vector<std::string_view> body;
  std::vector<Rule*> users;
  size_t open_references = 0;  // to rules that are not known to be terminals
  size_t operators = 0;        // with those rules written out

  bool is_terminal() const { return open_references == 0 && operators <= kMaxOperatorsInTerminal; }
};

using Rules = std::map<std::string_view, Rule>;

Rules read_rules(std::string_view text) {
  std::vector<std::string_view> symbols;
  while (!symbols.emplace_back(take_symbol(text, Notation::gbnf)).empty()) {
  }
  Rules rules;
  Rule* rule = nullptr;
  for (size_t i = 0; i + 1 < symbols.size(); ++i) {
    if (symbols[i + 1] == kGbnfDefines) {
      if (rules.contains(symbols[i])) fail("the grammar defines '{}' twice", printable(symbols[i]));
      rule = &rules.emplace(symbols[i], Rule{.number = i}).first->second;
      ++i;
    } else if (rule != nullptr) {
      rule->body.push_back(symbols[i]);
    }
  }
  return rules;
}

Rule& rule_named(Rules& rules, std::string_view name) {
  const auto found = rules.find(name);
  if (found == rules.end()) fail("the grammar has no rule named '{}'", printable(name));
  return found->second;
}

// A rule that never leads back to itself is a regular expression, which llguidance matches far faster.
void find_regular_rules(Rules& rules) {
  std::vector<Rule*> regular;
  for (auto& [name, rule] : rules) {
    for (const std::string_view symbol : rule.body) {
      if (contains("*+?{", symbol.substr(0, 1))) ++rule.operators;
      if (!is_name(symbol)) continue;
      rule_named(rules, symbol).users.push_back(&rule);
      ++rule.open_references;
    }
    if (rule.is_terminal()) regular.push_back(&rule);
  }
  for (size_t i = 0; i < regular.size(); ++i) {
    for (Rule* user : regular[i]->users) {
      --user->open_references;
      user->operators += regular[i]->operators;
      if (user->is_terminal()) regular.push_back(user);
    }
  }
}

std::string lark_name(const Rule& rule) {
  return fmt::format("{}_{}", rule.is_terminal() ? "RULE" : "rule", rule.number);
}

// Escapes are the same in both, but Rust's classes nest and have operators.
std::string lark_regex(std::string_view symbol, std::string_view needs_escape) {
  std::string regex;
  for (size_t i = 1; i + 1 < symbol.size(); ++i) {
    if (symbol[i] == '\\') {
      regex += symbol.substr(i++, 2);
    } else if (needs_escape.find(symbol[i]) != std::string_view::npos || symbol[i] == '\n' || symbol[i] == '/') {
      regex += fmt::format("\\x{:02x}", static_cast<int>(symbol[i]));
    } else {
      regex += symbol[i];
    }
  }
  return regex;
}

std::string lark_symbol(std::string_view symbol, Rules& rules) {
  if (is_name(symbol)) return lark_name(rule_named(rules, symbol));
  if (symbol == ".") return "/(?s:.)/";
  if (symbol[0] == '[') return "/[" + lark_regex(symbol, "[&~") + "]/";
  if (symbol[0] == '"' && symbol.size() > 2) return "/" + lark_regex(symbol, ".+*?()|[]{}^$") + "/";
  return std::string(symbol);
}

}  // namespace

bool is_gbnf(std::string_view text) {
  take_symbol(text, Notation::gbnf);
  return take_symbol(text, Notation::gbnf) == kGbnfDefines;
}

std::string gbnf_to_lark(std::string_view text) {
  Rules rules = read_rules(text);
  find_regular_rules(rules);
  std::string lark = "start: " + lark_name(rule_named(rules, "root"));
  for (const auto& [name, rule] : rules) {
    lark += "\n" + lark_name(rule) + ":";
    for (const std::string_view symbol : rule.body) lark += " " + lark_symbol(symbol, rules);
  }
  return lark;
}

}  // namespace nibble
