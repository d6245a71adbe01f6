#pragma once

#include <stdexcept>
#include <utility>

namespace nibble {

// Says that a request must be prepared anew, on a thread that may be held up.
class SlowWorkAhead : public std::runtime_error {
 public:
  SlowWorkAhead() : std::runtime_error("the request has slow work, and this thread takes none") {}
};

// While it lives, this thread takes only work whose time follows from a request's size.
class NoSlowWork {
 public:
  explicit NoSlowWork(bool active) : outer_(std::exchange(refuses, active)) {}
  ~NoSlowWork() { refuses = outer_; }
  NoSlowWork(const NoSlowWork&) = delete;
  NoSlowWork& operator=(const NoSlowWork&) = delete;

  // Any other work calls this before it begins.
  static void throw_if_active() {
    if (refuses) throw SlowWorkAhead();
  }

 private:
  static inline thread_local bool refuses = false;
  bool outer_;
};

}  // namespace nibble
