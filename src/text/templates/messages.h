#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

// The parts of a chat's message, in the shape that templates read.
namespace nibble {

bool is_instruction(const Json& message);
// A part for an image, whose "text" is its placeholder.
bool is_placeholder(const Json& part);
size_t count_calls(const Json& message);
// With a line end between its parts.
std::string text_of(const Json& message);

// With an empty line between the two, if neither is empty.
std::string paragraphs(std::string first, std::string_view second);

}  // namespace nibble
