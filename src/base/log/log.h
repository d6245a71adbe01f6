#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string_view>

namespace nibble {

enum class LogLevel : uint8_t { info, warning, error };

void set_log_level(LogLevel lowest);

// Writes one line to standard error. Control characters in it are escaped.
void log_line(LogLevel level, std::string_view line);

template <class... Args>
void log_info(fmt::format_string<Args...> format, Args&&... args) {
  log_line(LogLevel::info, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void log_warning(fmt::format_string<Args...> format, Args&&... args) {
  log_line(LogLevel::warning, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void log_error(fmt::format_string<Args...> format, Args&&... args) {
  log_line(LogLevel::error, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace nibble
