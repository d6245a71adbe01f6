#include "text/grammar/gbnf.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/grammar/lexer.h"

namespace nibble {
namespace {

constexpr size_t kMaxOperatorsInTerminal = 64;  // keeps a large grammar within check_grammar_cost
constexpr std::string_view kAnyCharacter = "/(?s:.)/";

bool is_gbnf_name(std::string_view symbol) { return is_name_character(symbol[0], Notation::gbnf); }

struct Rule {
  size_t number = 0;
  std::vector<std::string_view> body;
  std::vector<Rule*> users;
  size_t open_references = 0;  // to rules that are not known to be terminals
  size_t operators = 0;        // with those rules written out

  bool is_terminal() const { return open_references == 0 && operators <= kMaxOperatorsInTerminal; }
};

using Rules = std::map<std::string_view, Rule>;

bool is_closed(std::string_view symbol, char closer) {
  size_t end = 1;
  while (end < symbol.size() && symbol[end] != closer) end += symbol[end] == '\\' ? 2 : 1;
  return end < symbol.size();
}

// Anything else would mean something in Lark, or be reported in Lark's terms.
void check_symbol(std::string_view symbol, std::string_view rest) {
  if (const size_t kind = std::string_view("\"[{").find(symbol[0]); kind != std::string_view::npos) {
    const char closer = "\"]}"[kind];
    if (!is_closed(symbol, closer)) fail("the grammar lacks a closing {} after '{}'", closer, printable(symbol, 40));
    if (closer != '}' || symbol.find_first_not_of("0123456789, \t", 1) == symbol.size() - 1) return;
  } else if (is_gbnf_name(symbol) || symbol == kGbnfDefines || contains(".()|*+?", symbol)) {
    return;
  }
  fail("the grammar is not valid GBNF at '{}'", printable(to_valid_utf8(rest.substr(0, 40))));
}

Rules read_rules(std::string_view text) {
  std::vector<std::string_view> symbols;
  while (!symbols.emplace_back(take_symbol(text, Notation::gbnf)).empty()) {
    check_symbol(symbols.back(), {symbols.back().data(), symbols.back().size() + text.size()});
  }
  Rules rules;
  Rule* rule = nullptr;
  for (size_t i = 0; i + 1 < symbols.size(); ++i) {
    if (symbols[i] == kGbnfDefines) fail("the grammar has a '::=' without a rule's name before it");
    if (symbols[i + 1] == kGbnfDefines && is_gbnf_name(symbols[i])) {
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
      if (!is_gbnf_name(symbol)) continue;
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

// Takes one character of a string or a class, and spells it for Rust. Escapes that begin with a letter are the same.
std::string take_regex_character(std::string_view& text) {
  const bool escaped = text[0] == '\\';
  if (escaped) text.remove_prefix(1);
  const char first = text[0];
  size_t size = std::max<size_t>(character_length(text), 1);
  const bool named = escaped && std::isalnum(static_cast<unsigned char>(first)) != 0;
  if (const size_t width = std::string_view("xuU").find(first); named && width != std::string_view::npos) {
    size += size_t{2} << width;
    if (std::min(text.find_first_not_of("0123456789abcdefABCDEF", 1), text.size()) < size) {
      fail("the grammar has a '\\{}' that is not followed by {} hexadecimal digits", first, size - 1);
    }
  }
  const std::string_view character = text.substr(0, size);
  text.remove_prefix(size);
  if (contains("\\/\n.+*?()|[]{}^$&~-", {&first, 1})) return fmt::format("\\x{:02x}", static_cast<int>(first));
  return fmt::format("{}{}", named ? "\\" : "", character);
}

std::string lark_literal(std::string_view text) {
  std::string regex;
  while (!text.empty()) regex += take_regex_character(text);
  return regex.empty() ? "\"\"" : "/" + regex + "/";
}

std::string lark_class(std::string_view text) {
  if (text.empty()) fail("the grammar has an empty class, '[]', which nothing matches");
  if (text == "^") return std::string(kAnyCharacter);
  std::string regex = text.starts_with('^') ? "^" : "";
  text.remove_prefix(regex.size());
  while (!text.empty()) {
    regex += take_regex_character(text);
    if (text.size() < 2 || text[0] != '-') continue;
    text.remove_prefix(1);
    regex += "-" + take_regex_character(text);
  }
  return "/[" + regex + "]/";
}

std::string lark_symbol(std::string_view symbol, Rules& rules) {
  if (is_gbnf_name(symbol)) return lark_name(rule_named(rules, symbol));
  if (symbol == ".") return std::string(kAnyCharacter);
  if (symbol[0] == '[') return lark_class(symbol.substr(1, symbol.size() - 2));
  if (symbol[0] == '"') return lark_literal(symbol.substr(1, symbol.size() - 2));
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
