#include "text/grammar/lexer.h"

#include <algorithm>
#include <cctype>

#include "base/strings.h"

namespace nibble {

bool is_name_character(char c, Notation notation) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '-' ||
         (c == '%' && notation == Notation::lark);
}

std::string_view take_symbol(std::string_view& text, Notation notation) {
  const bool lark = notation == Notation::lark;
  while ((text = trim_left(text)).starts_with('#') || (lark && text.starts_with("//"))) {
    text.remove_prefix(std::min(text.find('\n'), text.size()));
  }
  if (text.empty()) return text;
  const std::string_view openers = lark ? "\"/" : "\"[{";
  const std::string_view closers = lark ? "\"/" : "\"]}";
  size_t size = 1;
  if (is_name_character(text[0], notation)) {
    while (size < text.size() && is_name_character(text[size], notation)) ++size;
  } else if (const size_t kind = openers.find(text[0]); kind != std::string_view::npos) {
    while (size < text.size() && text[size] != closers[kind]) size += text[size] == '\\' ? 2 : 1;
    ++size;
  } else if (lark && text[0] == '<') {
    size = text.find_first_of("<> \t\n", 1);
  } else if (!lark && text.starts_with(kGbnfDefines)) {
    size = kGbnfDefines.size();
  }
  const std::string_view symbol = text.substr(0, size);
  text.remove_prefix(symbol.size());
  return symbol;
}

}  // namespace nibble
