#pragma once

#include <csignal>
#include <cstdint>

namespace nibble {

// While one lives, Ctrl-C is noted and does not end the program.
class Interrupt {
 public:
  // What becomes of a read or a write that is waiting when it comes.
  enum class Waits : uint8_t { go_on, end };

  explicit Interrupt(Waits waits);
  ~Interrupt();
  Interrupt(const Interrupt&) = delete;
  Interrupt& operator=(const Interrupt&) = delete;

  // Since the last one was made.
  static bool came();

 private:
  struct sigaction earlier_{};
};

}  // namespace nibble
