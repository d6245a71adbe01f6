#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "engine/request.h"

namespace nibble {

// What TokenFilter::allowed() gives, or throws.
using PendingMask = std::future<std::span<const uint32_t>>;

// Threads that run filters, so that a costly grammar delays only its own sequence. They start as they are needed.
class MaskWorkers {
 public:
  // The filter first accepts the token, if there is one. If its owner lets go of it before its turn, nothing is done.
  PendingMask start(std::weak_ptr<TokenFilter> filter, std::optional<int32_t> token);

 private:
  void work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::deque<std::packaged_task<std::span<const uint32_t>()>> tasks_;
  size_t idle_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace nibble
