#include "base/log/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/log/structured_log.h"

namespace nibble {
namespace {

constexpr int64_t kBarWidth = 20;
constexpr double kSecondsBetweenBars = 0.1;
constexpr double kSecondsBetweenLogLines = 10;
constexpr const char* kClearLine = "\r\x1b[K";

}  // namespace

ProgressBar::ProgressBar(std::string activity, int64_t total, FormatAmount format_amount)
    : activity_(std::move(activity)),
      total_(total),
      format_amount_(format_amount),
      terminal_(isatty(STDERR_FILENO) == 1 && !log_is_json()) {
  log_info("{} ({})", activity_, format_amount_(total_));
}

ProgressBar::~ProgressBar() {
  if (terminal_) std::fputs(kClearLine, stderr);
}

void ProgressBar::advance(int64_t amount) {
  const std::lock_guard lock(mutex_);
  if (amount == 0 || done_ == total_) return;
  done_ = std::min(done_ + amount, total_);  // work that is done again can pass the total
  const double seconds = stopwatch_.seconds();
  if (done_ < total_ && seconds - shown_at_ < (terminal_ ? kSecondsBetweenBars : kSecondsBetweenLogLines)) return;
  shown_at_ = seconds;
  const double rate = static_cast<double>(done_) / std::max(seconds, 1e-6);
  const auto left = static_cast<int64_t>(static_cast<double>(total_ - done_) / rate);
  const std::string figures =
      fmt::format("{:3}%  {} of {}, {}/s, {}:{:02} left", done_ * 100 / total_, format_amount_(done_),
                  format_amount_(total_), format_amount_(static_cast<int64_t>(rate)), left / 60, left % 60);
  if (terminal_) {
    const std::string bar(done_ * kBarWidth / total_, '=');
    std::fputs(fmt::format("{}[{:<{}}] {}\r", kClearLine, bar, kBarWidth, figures).c_str(), stderr);
  } else {
    log_info("{}: {}", activity_, figures);
  }
}

}  // namespace nibble
