#pragma once

#include "cli/flags/flags.h"
#include "cli/flags/options.h"

namespace nibble {

void add_image_flags(Flags& flags, Options& options);

}  // namespace nibble
