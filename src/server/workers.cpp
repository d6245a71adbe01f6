#include "server/workers.h"

#include <malloc.h>

// Asio 1.74 uses std::exchange without including its header.
#include <utility>

#include <array>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

#include "base/requests/cancellation.h"

namespace nibble {

using Pool = boost::asio::thread_pool;

struct Workers::State {
  std::atomic<int> running = 0;
  std::array<Pool, 4> lanes{Pool(4), Pool(2), Pool(2), Pool(4)};
};

// Where another allocator has replaced glibc's, the first trim sets that up, which two threads must not do at once.
Workers::Workers() : state_(std::make_unique<State>()) { malloc_trim(0); }

Workers::~Workers() = default;

void Workers::run(Lane lane, GoneFlag gone, Task task) {
  auto work = [&running = state_->running, lane, gone = std::move(gone), task = std::move(task)]() mutable {
    ++running;
    const CancellationScope scope(*gone);
    if (!*gone) disconnect_on_failure(*gone, task);
    task = nullptr;
    // A cgroup would go on counting what malloc keeps.
    if (lane != Lane::quick) malloc_trim(0);
    --running;
  };
  boost::asio::post(state_->lanes.at(static_cast<size_t>(lane)), std::move(work));
}

bool Workers::stop() {
  for (Pool& lane : state_->lanes) lane.stop();
  return state_->running == 0;
}

void Workers::join() {
  stop();
  for (Pool& lane : state_->lanes) lane.join();
}

}  // namespace nibble
