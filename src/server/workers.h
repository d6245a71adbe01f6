#pragma once

#include <cstdint>
#include <memory>

#include "server/http/http.h"

namespace nibble {

// Work of each size has threads of its own, so that it never waits for larger work. A short request can name an image
// that takes long to fetch or decode, so those have theirs too.
enum class Lane : uint8_t { quick, slow, bulk, images };

// The threads that prepare requests and write long responses.
class Workers {
 public:
  Workers();
  ~Workers();

  // The task is skipped or cancelled if its client goes. If it throws, its client is disconnected.
  void run(Lane lane, GoneFlag gone, Task task);
  // Starts no more tasks, and says whether none is running.
  bool stop();
  void join();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nibble
