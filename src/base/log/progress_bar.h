#pragma once

#include <cstdint>
#include <mutex>
#include <string>

#include "base/stopwatch.h"

namespace nibble {

// Shows long work on standard error: a live bar on a terminal, and elsewhere a log line now and then and at the end.
class ProgressBar {
 public:
  using FormatAmount = std::string (*)(int64_t);  // with its unit, as format_bytes does

  ProgressBar(std::string activity, int64_t total, FormatAmount format_amount);
  ~ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  // Any thread may call it.
  void advance(int64_t amount);

 private:
  const std::string activity_;
  const int64_t total_;
  const FormatAmount format_amount_;
  const bool terminal_;
  const Stopwatch stopwatch_;
  std::mutex mutex_;
  double shown_at_ = 0;
  int64_t done_ = 0;
};

}  // namespace nibble
