#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "backend/model_runner.h"
#include "engine/images/image_feeder.h"
#include "engine/sampling/sampling_builder.h"
#include "engine/scheduler.h"
#include "engine/speculation/speculator.h"
#include "engine/watchdog.h"
#include "parallel/exit_deadline.h"

namespace nibble {

struct EngineOptions {
  int vocab = 0;
  bool prefix_caching = true;
  bool priority_scheduling = false;
  uint64_t seed = 0;        // for requests that have none
  double step_timeout = 0;  // in seconds; 0 is none. A step that takes longer ends the process
  Speculation speculation;
  bool paces_steps = false;         // by the clock, so that long prompts do not stall other streams
  std::string name = "the engine";  // in its errors
  std::function<void(const AdapterLoad&)> load_adapter;  // onto every rank
  ImageEncoder encode_image;                             // if the memory has a tower
};

// Throws what Generator::submit() is to throw.
void check_request(const Request& request, const Generator& generator);

// Runs requests on a thread of its own, which alone uses the model.
class Engine final : public Generator {
 public:
  Engine(ModelRunner& model, const MemoryPlan& memory, const EngineOptions& options);
  // Requests that are still running end with an error.
  ~Engine() override;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  int max_context() const override { return context_; }
  int vocab_size() const override { return options_.vocab; }
  bool healthy() const override { return healthy_; }
  EngineStats stats() const override;
  bool schedules_by_priority() const override { return options_.priority_scheduling; }
  std::optional<EngineFailure> failure() const override;
  RequestId submit(Request request, Listener listener) override;
  void cancel(RequestId id) override { post({id}); }
  void cancel_choice(RequestId id, int choice) override { post({id, choice}); }

 private:
  struct Cancellation {
    RequestId id = 0;
    std::optional<int> choice;  // or all
  };

  void post(const Cancellation& cancellation);
  // False when it is time to stop.
  bool take_mail(bool wait);
  void work();
  void run_steps();
  void run_pipeline();
  void start_first_masks(const Batch& batch);
  void resume_late_sequences(bool wait);
  void sample(Batch& batch, bool again = false);
  bool add_next_token(Chunk& chunk, std::chrono::steady_clock::time_point deadline);
  void commit(Batch& batch);
  // Whether any drafts are left to verify.
  bool commit_tokens(Batch& batch, const StepOutput& output, bool again);
  void take_tokens(const Batch& batch, Chunk& chunk, const StepOutput& output, size_t first_row);
  bool is_finite(const Sequence& sequence, const SampledToken& token, int position);
  void commit_pooled(const Batch& batch, std::span<const float> rows);
  void advance(const std::shared_ptr<Sequence>& sequence, Progress progress);
  // Ends every choice.
  void fail_request(const RequestState& request, const std::string& error, bool request_at_fault = false);
  template <class Work>
  bool on_behalf_of(const RequestState& request, const Work& work);
  void give_up_on_step();
  void report_failure(const EngineFailure& failure);
  EngineStats current_stats() const;
  void deliver();

  ModelRunner& model_;
  EngineOptions options_;
  int context_;
  int stages_;
  // A stage on the CPU is so much the slowest that it had better read its weights once for all. A drafter needs the
  // step before its own.
  bool decodes_together_;
  Scheduler scheduler_;
  ImageFeeder images_;
  StepPacer pacer_;
  Stopwatch since_commit_;
  Speculator speculator_;
  SamplingBuilder builder_;
  MaskWorkers mask_workers_;
  std::vector<std::shared_ptr<Sequence>> late_;  // whose masks are
  std::vector<std::pair<std::shared_ptr<Sequence>, Progress>> outbox_;

  mutable std::mutex mutex_;
  std::condition_variable mail_;
  std::vector<std::shared_ptr<Sequence>> arrivals_;
  std::vector<Cancellation> cancellations_;
  RequestId next_id_ = 1;
  EngineStats stats_;
  bool stopping_ = false;
  std::optional<EngineFailure> failure_;
  std::atomic<bool> healthy_ = true;
  ExitDeadline exit_deadline_;
  Watchdog watchdog_;
  std::thread thread_;
};

}  // namespace nibble
