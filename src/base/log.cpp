#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <array>

#include "base/error.h"

namespace nibble {
namespace {

constexpr size_t kMaxLineBytes = 4000;

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger created("nibble", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
    created.set_pattern("%H:%M:%S %^%l%$ %v");
    return created;
  }();
  return instance;
}

spdlog::level::level_enum to_spdlog(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  return kLevels[static_cast<size_t>(level)];
}

}  // namespace

void set_log_level(LogLevel lowest) { logger().set_level(to_spdlog(lowest)); }

void log_line(LogLevel level, std::string_view line) {
  logger().log(to_spdlog(level), spdlog::string_view_t(printable(line, kMaxLineBytes)));
}

}  // namespace nibble
