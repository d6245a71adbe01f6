#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

namespace nibble {

// Notices that a piece of work has gone on too long, which the thread that does it cannot.
class Watchdog {
 public:
  // `on_timeout` is called once at most, on a thread of its own. A timeout of 0 is none.
  Watchdog(std::chrono::duration<double> timeout, std::function<void()> on_timeout);

  void begin() { deadline_ = Clock::now() + timeout_; }
  void end() { deadline_ = Clock::time_point::max(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::duration timeout_;
  std::atomic<Clock::time_point> deadline_ = Clock::time_point::max();
  std::jthread thread_;
};

}  // namespace nibble
