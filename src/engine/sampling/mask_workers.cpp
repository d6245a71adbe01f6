#include "engine/sampling/mask_workers.h"

namespace nibble {
namespace {

constexpr size_t kMaxThreads = 4;

}  // namespace

PendingMask MaskWorkers::start(std::weak_ptr<TokenFilter> filter, std::optional<int32_t> token) {
  const std::scoped_lock lock(mutex_);
  if (idle_ <= tasks_.size() && threads_.size() < kMaxThreads) {
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
  tasks_.emplace_back([filter = std::move(filter), token] {
    const std::shared_ptr<TokenFilter> alive = filter.lock();
    if (alive && token) alive->accept(*token);
    return alive ? alive->allowed() : std::span<const uint32_t>();
  });
  queued_.notify_one();
  return tasks_.back().get_future();
}

void MaskWorkers::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  for (++idle_; queued_.wait(lock, stop, [&] { return !tasks_.empty(); }) && !stop.stop_requested(); ++idle_) {
    --idle_;
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

}  // namespace nibble
