#pragma once

#include <atomic>
#include <stdexcept>
#include <utility>

namespace nibble {

// While it lives, this thread works for someone who may set `cancelled`.
class CancellationScope {
 public:
  explicit CancellationScope(const std::atomic<bool>& cancelled) : outer_(std::exchange(current, &cancelled)) {}
  ~CancellationScope() { current = outer_; }
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;

  // Long work calls this between its parts.
  static void throw_if_cancelled() {
    if (current != nullptr && *current) throw std::runtime_error("the request was cancelled");
  }

 private:
  static inline thread_local const std::atomic<bool>* current = nullptr;
  const std::atomic<bool>* outer_;
};

}  // namespace nibble
