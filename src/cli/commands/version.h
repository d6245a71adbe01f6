#pragma once

#include <string>

namespace nibble {

// With the devices and modules that this program finds.
std::string describe_version();

}  // namespace nibble
