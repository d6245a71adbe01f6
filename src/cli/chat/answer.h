#pragma once

#include <string_view>

#include "text/generation_request.h"

namespace nibble {

// Prints the reply as it comes, and gives all of it. It has no end if an Interrupt stopped it.
Reply stream_answer(Generator& generator, PreparedRequest prepared);

// A line from the program itself, on standard error.
void tell(std::string_view notice);

}  // namespace nibble
