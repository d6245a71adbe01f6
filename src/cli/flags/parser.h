#pragma once

#include <string>
#include <vector>

#include "cli/flags/flags.h"

namespace nibble {

// Reads a command line as vLLM spells it: underscores, -tp, prefixes, --flag.key for JSON, and the flags of a --config
// file, which the command line beats. The file may also hold `serving_flags` that the command lacks; they are skipped.
// Each flag that was given then takes its values once, in the order of declaration. Returns the positional arguments.
std::vector<std::string> parse_flags(const std::vector<std::string>& words, const Flags& flags,
                                     const Flags& serving_flags, std::vector<std::string>& notes);

}  // namespace nibble
