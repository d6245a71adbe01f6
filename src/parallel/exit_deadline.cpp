#include "parallel/exit_deadline.h"

#include <condition_variable>
#include <cstdlib>
#include <system_error>

#include "base/log/log.h"

namespace nibble {

void ExitDeadline::start(std::string cause) try {
  std::call_once(started_, [&] {
    timer_ = std::jthread([grace = grace_, cause = std::move(cause)](const std::stop_token& lifted) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      // The result is no guide: libstdc++ does not ask the predicate again after every stop.
      std::condition_variable_any().wait_for(lock, lifted, grace, [] { return false; });
      if (lifted.stop_requested()) return;
      log_error("{}. The ranks have not stopped, so the process ends now", cause);
      std::_Exit(EXIT_FAILURE);
    });
  });
} catch (const std::system_error& error) {
  // The failure may be a lack of memory, and must still be reported.
  log_warning("there is no deadline for the ranks to stop: {}", error.what());
}

void ExitDeadline::lift() {
  std::call_once(started_, [] {});
  timer_.request_stop();
}

}  // namespace nibble
