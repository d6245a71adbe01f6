#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace nibble {

inline constexpr std::string_view kWhitespace = " \t\n\r\f\v";

inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::string_view trim_left(std::string_view text);
std::string_view trim_right(std::string_view text);
inline std::string_view trim(std::string_view text) { return trim_left(trim_right(text)); }

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// How many bytes at the end of `text` could grow into `marker`.
size_t partial_marker_length(std::string_view text, std::string_view marker);

// Removes the whole characters from the front of `bytes` and returns them, with U+FFFD for each ill-formed run. What
// remains may yet become a character.
std::string take_whole_characters(std::string& bytes);
std::string to_valid_utf8(std::string_view bytes);

size_t count_characters(std::string_view utf8);
// Removes the first character of well-formed text.
char32_t take_character(std::string_view& utf8);
void append_character(char32_t code, std::string& utf8);

}  // namespace nibble
