#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace nibble {

// Of the character that starts `bytes`, which are not empty; 0 if it is ill-formed or cut short.
size_t character_length(std::string_view bytes);

// Removes the whole characters from the front of `bytes` and returns them, with U+FFFD for each ill-formed run. What
// remains may yet become a character.
std::string take_whole_characters(std::string& bytes);
std::string to_valid_utf8(std::string_view bytes);

// These three are for well-formed text.
size_t count_characters(std::string_view text);
char32_t take_character(std::string_view& text);
void append_character(char32_t code, std::string& text);

}  // namespace nibble
