#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "engine/request.h"

namespace nibble::testing {

// Gives every request the same tokens, from a thread of its own. When they run out, the request stalls. Its stats count
// choices.
class FakeGenerator final : public Generator {
 public:
  int max_context() const override { return 200'000; }
  int vocab_size() const override { return 400; }
  bool healthy() const override { return healthy_; }

  EngineStats stats() const override {
    const std::scoped_lock lock(mutex_);
    return {.running = static_cast<int>(running_.size())};
  }

  RequestId submit(Request request, Listener listener) override {
    const std::scoped_lock lock(mutex_);
    submitted_.push_back(request);
    for (int choice = 0; choice < request.choices; ++choice) {
      running_[{submitted_.size(), choice}] = {request, listener};
    }
    wake();
    return submitted_.size();
  }

  void cancel(RequestId id) override {
    const std::scoped_lock lock(mutex_);
    std::erase_if(running_, [&](const auto& entry) { return entry.first.first == id; });
  }

  void cancel_choice(RequestId id, int choice) override {
    const std::scoped_lock lock(mutex_);
    running_.erase({id, choice});
  }

  bool schedules_by_priority() const override { return by_priority_; }

  // To every choice, or to one. A negative token ends it with an error.
  void say(const std::vector<int32_t>& more, std::optional<int> only_choice = {}) {
    const std::scoped_lock lock(mutex_);
    for (int choice = 0; choice < kMaxChoices; ++choice) {
      if (choice == only_choice.value_or(choice)) {
        scripts_[choice].insert(scripts_[choice].end(), more.begin(), more.end());
      }
    }
    wake();
  }

  void break_down() { healthy_ = false; }
  void schedule_by_priority() { by_priority_ = true; }

  std::vector<Request> requests() const {
    const std::scoped_lock lock(mutex_);
    return submitted_;
  }

  Request last_request() const { return requests().at(requests().size() - 1); }

 private:
  static constexpr int kMaxChoices = 3;

  struct Running {
    Request request;
    Listener listener;
    size_t position = 0;
  };

  void wake() {
    has_work_ = true;
    changed_.notify_one();
  }

  static Progress step(const Request& request, size_t position, int32_t token) {
    if (token < 0) return {.finish = Finish::error, .error = "the device is on fire"};
    Progress progress{.token = ScoredToken{token, -0.5F, 1, {{token, -0.5F}}}};
    if (std::cmp_equal(position + 1, request.max_tokens)) progress.finish = Finish::length;
    if (std::ranges::count(request.stop_tokens, token) > 0) progress.finish = Finish::stop_token;
    return progress;
  }

  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return has_work_; })) {
      has_work_ = false;
      std::vector<std::pair<Listener, Progress>> outbox;
      for (auto entry = running_.begin(); entry != running_.end();) {
        Running& one = entry->second;
        const int choice = entry->first.second;
        const std::vector<int32_t>& script = scripts_.at(choice);
        bool finished = false;
        for (; !finished && one.position < script.size(); ++one.position) {
          Progress progress = step(one.request, one.position, script[one.position]);
          progress.choice = choice;
          finished = progress.finish.has_value();
          outbox.emplace_back(one.listener, std::move(progress));
        }
        entry = finished ? running_.erase(entry) : std::next(entry);
      }
      // As in the engine, a listener may take locks, cancel or submit.
      lock.unlock();
      for (auto& [listener, progress] : outbox) listener(std::move(progress));
      lock.lock();
    }
  }

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  bool has_work_ = false;
  std::atomic<bool> healthy_ = true;
  std::atomic<bool> by_priority_ = false;
  std::array<std::vector<int32_t>, kMaxChoices> scripts_;
  std::vector<Request> submitted_;
  std::map<std::pair<RequestId, int>, Running> running_;
  std::jthread thread_{[this](const std::stop_token& stop) { run(stop); }};
};

}  // namespace nibble::testing
