#pragma once

#include <cstdint>
#include <string_view>

namespace nibble {

enum class Notation : uint8_t { gbnf, lark };

inline constexpr std::string_view kGbnfDefines = "::=";

bool is_name_character(char c, Notation notation);

// Skips space and comments, and takes a name, a string or an operator; in GBNF also a character class or a count in
// braces; in Lark also a regular expression or a special token. Empty at the end.
std::string_view take_symbol(std::string_view& text, Notation notation);

}  // namespace nibble
