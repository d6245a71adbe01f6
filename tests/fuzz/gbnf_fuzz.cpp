// Arbitrary text as a GBNF grammar. It is refused with an Error, or becomes plain Lark that its layout has no part in.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "property.h"
#include "text/grammar/gbnf.h"
#include "text/grammar/lexer.h"

namespace nibble {
namespace {

std::optional<std::string> translate(std::string_view text) {
  try {
    return gbnf_to_lark(text);
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string with_other_layout(std::string_view text) {
  std::string spaced;
  for (std::string_view symbol; !(symbol = take_symbol(text, Notation::gbnf)).empty();) {
    spaced.append(symbol).append(" # \"[{ a ::=\n\t");
  }
  return spaced;
}

// In Rust's syntax a class ends at its first bare ']', and holds no class and no operation on sets.
void check_regex(std::string_view regex) {
  if (regex == "(?s:.)") return;
  const bool is_class = regex.starts_with('[');
  if (is_class) regex = regex.substr(1, regex.size() - 2);
  for (size_t i = 0; i < regex.size(); i += regex[i] == '\\' ? 2 : 1) {
    require(!contains(is_class ? "[]&~" : "[](){}.*+?|^$", regex.substr(i, 1)), "a character stands for itself");
    require(!is_class || regex.substr(i, 2) != "--", "a dash is a range or itself");
  }
}

void check_lark(const std::string& lark) {
  require(to_valid_utf8(lark) == lark, "the Lark is UTF-8");
  std::set<std::string> defined;
  std::set<std::string> used;
  for (const std::string& line : split(lark, '\n')) {
    std::string_view rest = line;
    const std::string_view name = take_symbol(rest, Notation::lark);
    require(take_symbol(rest, Notation::lark) == ":", "each line is a rule");
    require(defined.emplace(name).second, "a rule is defined once");
    for (std::string_view symbol; !rest.empty();) {
      symbol = take_symbol(rest, Notation::lark);
      require(!symbol.empty(), "nothing becomes a comment");
      if (symbol.starts_with("RULE_") || symbol.starts_with("rule_")) {
        require(!name.starts_with('R') || (symbol[0] == 'R' && symbol != name), "a terminal uses only other terminals");
        used.emplace(symbol);
      } else if (symbol[0] == '/') {
        require(symbol.size() > 2 && symbol.ends_with('/'), "a regular expression is closed");
        check_regex(symbol.substr(1, symbol.size() - 2));
      } else {
        require(symbol == "\"\"" || symbol.find_first_not_of("()|*+?{},0123456789") == std::string_view::npos,
                "no syntax of Lark's own gets through");
      }
    }
  }
  require(std::ranges::includes(defined, used), "each rule that is used is defined");
}

}  // namespace
}  // namespace nibble

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace nibble;
  const std::string text = to_valid_utf8({reinterpret_cast<const char*>(data), size});
  if (!is_gbnf(text)) return 0;
  const std::optional<std::string> lark = translate(text);
  if (!lark) return 0;
  check_lark(*lark);
  require(translate(with_other_layout(text)) == lark, "space and comments change nothing");
  return 0;
}
