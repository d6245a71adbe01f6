#pragma once

#include <string>
#include <string_view>

namespace nibble {

// Whether the first rule is written `name ::= ...`.
bool is_gbnf(std::string_view text);

// The same language in llguidance's Lark. The rule `root` is the start.
std::string gbnf_to_lark(std::string_view text);

}  // namespace nibble
