#include "base/log/log.h"

#include <fmt/ranges.h>
#include <spdlog/async.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <array>
#include <atomic>
#include <chrono>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/error.h"
#include "base/log/background_log.h"
#include "base/log/structured_log.h"
#include "base/stopwatch.h"
#include "base/strings.h"

namespace nibble {
namespace {

constexpr size_t kMaxLineBytes = 4000;
constexpr size_t kMaxWaitingLines = 4096;
constexpr double kMaxFlushSeconds = 1;
constexpr const char* kTextPattern = "%Y-%m-%dT%H:%M:%S.%e%z %^%l%$ %v";
constexpr const char* kJsonPattern = R"({"time":"%Y-%m-%dT%H:%M:%S.%e%z","level":"%l",%v)";

struct Log {
  Log() { logger->set_pattern(kTextPattern); }

  std::shared_ptr<spdlog::logger> logger =
      std::make_shared<spdlog::logger>("nibble", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  std::shared_ptr<spdlog::details::thread_pool> writer;  // only in the background
  std::atomic<size_t> drops_reported = 0;
  bool json = false;
};

// Never destroyed, which would wait for the writer.
Log& the_log() {
  static Log* const kLog = new Log;
  return *kLog;
}

spdlog::level::level_enum to_spdlog(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  return kLevels[static_cast<size_t>(level)];
}

// The pattern has opened the object.
std::string json_line(std::string_view message, const Json& fields) {
  std::vector<std::string> lines = split(message, '\n');
  for (std::string& one : lines) one = printable(one, kMaxLineBytes);
  Json line = {{"message", fmt::format("{:.{}}", fmt::to_string(fmt::join(lines, "\n")), 2 * kMaxLineBytes)}};
  line.update(fields);
  return line.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace).substr(1);
}

std::string plain_line(std::string_view message) {
  return log_is_json() ? json_line(message, Json::object()) : printable(message, kMaxLineBytes);
}

// A value is quoted unless it is one plain word, so that no client's text can pass for another field.
std::string logfmt_value(const Json& value) {
  const std::string text = to_json_text(value);
  const bool is_word = value.is_string() && text.size() > 2 && text.find_first_of(" =\\") == std::string::npos;
  return is_word ? text.substr(1, text.size() - 2) : text;
}

void report_drops(Log& log) {
  const size_t total = log.writer->overrun_counter();
  if (const size_t before = log.drops_reported.exchange(total); total > before) {
    log.logger->warn("{}", plain_line(fmt::format("{} lines of the log were dropped, because its reader fell behind",
                                                  total - before)));
  }
}

bool wait_for_writer(const Log& log) {
  // This only joins the queue. Once it has left it, all before it has been written.
  log.logger->flush();
  for (const Stopwatch waiting; log.writer->queue_size() > 0;) {
    if (waiting.seconds() > kMaxFlushSeconds) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

void write_line(LogLevel level, const std::string& line) {
  Log& log = the_log();
  const bool caught_up = log.writer && log.writer->queue_size() == 0;
  if (caught_up) report_drops(log);
  log.logger->log(to_spdlog(level), spdlog::string_view_t(line));
  // An error may be the last thing that the process says.
  if (caught_up && level == LogLevel::error) wait_for_writer(log);
}

}  // namespace

void set_log_level(LogLevel lowest) { the_log().logger->set_level(to_spdlog(lowest)); }

void set_json_log(bool json) {
  the_log().json = json;
  the_log().logger->set_pattern(json ? kJsonPattern : kTextPattern);
}

bool log_is_json() { return the_log().json; }

void log_line(LogLevel level, std::string_view line) { write_line(level, plain_line(line)); }

void log_fields(LogLevel level, std::string_view message, const Json& in_message, const Json& fields) {
  if (log_is_json()) {
    Json all = in_message;
    all.update(fields);
    return write_line(level, json_line(message, all));
  }
  std::string line(message);
  for (const auto& [key, value] : fields.items()) line += fmt::format(" {}={}", key, logfmt_value(value));
  log_line(level, line);
}

void start_background_log() {
  Log& log = the_log();
  log.writer = std::make_shared<spdlog::details::thread_pool>(kMaxWaitingLines, 1);
  const auto queued = std::make_shared<spdlog::async_logger>("nibble", log.logger->sinks().front(), log.writer,
                                                             spdlog::async_overflow_policy::overrun_oldest);
  queued->set_level(log.logger->level());
  log.logger = queued;
}

bool flush_log() {
  Log& log = the_log();
  if (!log.writer) return true;
  if (!wait_for_writer(log)) return false;
  report_drops(log);
  return wait_for_writer(log);
}

}  // namespace nibble
