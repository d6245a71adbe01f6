#include "checkpoint/hub/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/log.h"

namespace nibble::hub {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kBarWidth = 20;
constexpr const char* kClearLine = "\r\x1b[K";

}  // namespace

Progress::Progress(std::string label, int64_t total)
    : label_(std::move(label)), total_(std::max<int64_t>(total, 1)), terminal_(isatty(STDERR_FILENO) == 1) {
  log_info("downloading {} ({})", label_, format_bytes(total));
}

Progress::~Progress() {
  if (terminal_) std::fputs(kClearLine, stderr);
}

void Progress::advance(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  done_ = std::min(done_ + bytes, total_);
  const Clock::time_point now = Clock::now();
  if (done_ == 0 || now - shown_ < (terminal_ ? 100ms : 10s)) return;
  shown_ = now;
  const double rate = static_cast<double>(done_) / std::chrono::duration<double>(now - start_).count();
  const auto left = static_cast<int64_t>(static_cast<double>(total_ - done_) / rate);
  const std::string figures =
      fmt::format("{:3}%  {} of {}, {}/s, {}:{:02} left", done_ * 100 / total_, format_bytes(done_),
                  format_bytes(total_), format_bytes(static_cast<int64_t>(rate)), left / 60, left % 60);
  if (terminal_) {
    const std::string bar(done_ * kBarWidth / total_, '=');
    std::fputs(fmt::format("{}[{:<{}}] {}\r", kClearLine, bar, kBarWidth, figures).c_str(), stderr);
  } else {
    log_info("downloading {}: {}", label_, figures);
  }
}

}  // namespace nibble::hub
