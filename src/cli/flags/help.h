#pragma once

#include <string>
#include <string_view>

#include "cli/flags/flags.h"

namespace nibble {

// The usage line of a command, then its positional arguments and each group of its flags.
std::string describe_flags(std::string_view command, const Flags& flags);

}  // namespace nibble
