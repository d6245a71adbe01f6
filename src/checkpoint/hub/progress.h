#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace nibble::hub {

// Shows a download on standard error: a live line on a terminal, an occasional log line elsewhere.
class Progress {
 public:
  Progress(std::string label, int64_t total);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void advance(int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  const std::string label_;
  const int64_t total_;
  const bool terminal_;
  const Clock::time_point start_ = Clock::now();
  std::mutex mutex_;
  Clock::time_point shown_ = start_;
  int64_t done_ = 0;
};

}  // namespace nibble::hub
