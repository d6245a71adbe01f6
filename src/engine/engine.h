#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/os/thread_pool.h"
#include "engine/forward.h"
#include "engine/sampler.h"
#include "engine/scheduler.h"

namespace nibble {

struct EngineOptions {
  int vocab = 0;
  bool share_prefixes = true;
  uint64_t seed = 0;  // for requests that have none
};

// Runs requests on a thread of its own, which alone uses the model and the pool.
class Engine final : public Generator {
 public:
  Engine(Forward& model, ThreadPool& pool, const MemoryPlan& memory, const EngineOptions& options);
  // Requests that are still running end with an error.
  ~Engine() override;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  int max_context() const override { return context_; }
  int vocab_size() const override { return options_.vocab; }
  bool healthy() const override { return healthy_; }
  EngineStats stats() const override;
  RequestId submit(Request request, Listener listener) override;
  void cancel(RequestId id) override { cancel_choice(id, kEveryChoice); }
  void cancel_choice(RequestId id, int choice) override;
  bool schedules_by_priority() const override { return false; }

 private:
  static constexpr int kEveryChoice = -1;

  // One output row of a step.
  struct Row {
    Sequence* sequence = nullptr;
    int position = 0;
    bool yields_token = false;
    std::span<const uint32_t> allowed;
    ScoredToken result;
    std::string error;
    bool request_at_fault = false;
  };

  void check(const Request& request) const;
  void work();
  void run_steps();
  // False when it is time to stop.
  bool take_mail(bool wait);
  bool device_chooses(const Sequence& sequence) const;
  bool needs_logits(const Turn& turn) const;
  std::vector<TokenDraw> draws_of(const Batch& batch) const;
  static std::vector<Row> rows_of(const Batch& batch);
  void decide(Row& row, const BestToken& best, std::span<const float> logits, Sampler& sampler) const;
  void conclude(const Batch& batch, std::vector<Row>& rows);
  void advance(const std::shared_ptr<Sequence>& sequence, Row& row);
  void end(const std::shared_ptr<Sequence>& sequence, std::string error, bool request_at_fault = false);
  void deliver();

  Forward& model_;
  ThreadPool& pool_;
  EngineOptions options_;
  int context_;
  Scheduler scheduler_;
  std::vector<Sampler> samplers_;
  std::vector<std::pair<std::shared_ptr<Sequence>, Progress>> outbox_;

  mutable std::mutex mutex_;
  std::condition_variable mail_;
  std::vector<std::shared_ptr<Sequence>> arrivals_;
  std::vector<std::pair<RequestId, int>> cancellations_;
  RequestId last_id_ = 0;
  EngineStats stats_;
  bool stopping_ = false;
  std::atomic<bool> healthy_ = true;
  std::thread thread_;
};

}  // namespace nibble
