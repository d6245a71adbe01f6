#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

inline constexpr std::string_view kWhitespace = " \t\n\r\f\v";

inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::string_view trim_left(std::string_view text);
std::string_view trim_right(std::string_view text);
inline std::string_view trim(std::string_view text) { return trim_left(trim_right(text)); }

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);
std::string lower_case(std::string_view text);  // of ASCII letters only
std::vector<std::string> split(std::string_view text, char separator);

// How many bytes at the end of `text` could grow into `marker`.
size_t partial_marker_length(std::string_view text, std::string_view marker);

}  // namespace nibble
