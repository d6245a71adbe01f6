#pragma once

#include <span>
#include <string>
#include <string_view>

#include "cli/flags/flags.h"

// Shell completion. A shell's script asks the program, so it never falls behind the flags.
namespace nibble {

// The command that the scripts call, with the words up to and with the one at the cursor. It prints a line for each
// candidate, with a tab before its description. A last line of kCompleteFiles asks the shell to add files.
inline constexpr std::string_view kCompleteCommand = "__complete";
inline constexpr std::string_view kCompleteFiles = ":files";

std::string_view completion_script(std::string_view shell);

// For the words that follow a command with these flags.
std::string complete_words(std::span<const std::string> words, const Flags& flags);

}  // namespace nibble
