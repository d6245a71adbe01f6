#pragma once

#include <string_view>

namespace nibble {

// A module lies beside the program, or in lib/nibble next to its folder. It is never closed, as its code must outlive
// all that it makes and throws. `remedy` ends the Error for a missing one.
void* find_module_entry(std::string_view file, const char* symbol, std::string_view remedy);

}  // namespace nibble
