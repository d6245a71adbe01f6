#include "engine/watchdog.h"

#include <condition_variable>
#include <mutex>

namespace nibble {

Watchdog::Watchdog(std::chrono::duration<double> timeout, std::function<void()> on_timeout)
    : timeout_(std::chrono::duration_cast<Clock::duration>(timeout)) {
  if (timeout.count() == 0) return;
  thread_ = std::jthread([this, on_timeout = std::move(on_timeout)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    // It looks twice, so that a process that was only suspended has time to go on.
    for (Clock::time_point missed; !stop.stop_requested();) {
      std::condition_variable_any().wait_for(lock, stop, timeout_ / 8, [] { return false; });
      const Clock::time_point deadline = deadline_;
      if (deadline == missed) return on_timeout();
      if (Clock::now() > deadline) missed = deadline;
    }
  });
}

}  // namespace nibble
