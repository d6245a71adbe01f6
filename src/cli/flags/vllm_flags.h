#pragma once

#include "cli/flags/flags.h"

// The flags and variables of vLLM that nibble does not implement. One that cannot change a result is ignored with a
// note, and any other is refused with the reason.
namespace nibble {

void add_unimplemented_flags(Flags& flags, Options& options);
void check_unimplemented_variables(Options& options);

}  // namespace nibble
