#pragma once

#include <chrono>
#include <mutex>
#include <string>
#include <thread>

namespace nibble {

// Ends the process if it does not wind down soon after a rank fails. The others may be stuck in a sum between GPUs,
// which nothing on the host interrupts.
class ExitDeadline {
 public:
  explicit ExitDeadline(std::chrono::milliseconds grace = std::chrono::seconds(5)) : grace_(grace) {}

  // Any thread may call it, and the first cause counts. Destroying the deadline lifts it.
  void start(std::string cause);
  // For good.
  void lift();

 private:
  std::chrono::milliseconds grace_;
  std::once_flag started_;
  std::jthread timer_;
};

}  // namespace nibble
