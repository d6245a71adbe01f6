#pragma once

#include <string_view>

namespace nibble {

inline constexpr int kMaxOptionalParts = 500;

// llguidance limits its work between the steps of a regular expression, but one step can take time and memory in the
// square of the number of optional parts. This refuses a Lark grammar whose expressions, with their terminals written
// out, together cost more than one with kMaxOptionalParts.
void check_grammar_cost(std::string_view lark);

}  // namespace nibble
