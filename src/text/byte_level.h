#pragma once

#include <string>
#include <string_view>

// Byte-level vocabularies spell printable bytes as themselves, and number the others from U+0100.
namespace nibble {

std::string to_byte_level(std::string_view bytes);
// A spelling with any other character stands for itself.
std::string from_byte_level(std::string_view spelling);

}  // namespace nibble
