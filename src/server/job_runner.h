#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>

#include "server/api_error.h"
#include "server/http/event_loop.h"
#include "server/job.h"
#include "server/metrics.h"

namespace nibble {

// Runs jobs on the engine and sends their results to clients. For the event loop's thread.
class JobRunner {
 public:
  JobRunner(const ServedModel& model, std::string model_name, EventLoop& loop, Metrics& metrics);
  ~JobRunner();

  // Throws, with nothing sent, if the engine refuses the job.
  void start(Job job, std::shared_ptr<Exchange> exchange);
  void fail_all(const ApiError& error);

  size_t jobs() const { return active_.size(); }
  // These two count what has not finished.
  size_t sequences() const { return sequences_; }
  size_t prompt_tokens() const { return prompt_tokens_; }

 private:
  struct Active;
  struct Sequence;

  void advance(uint64_t key, size_t choice, Progress progress);
  void record(const Active& active, Sequence& sequence, const Progress& progress);
  void release(Sequence& sequence);
  void complete(uint64_t key);
  // With no error, the client has gone.
  void drop(uint64_t key, const ApiError* error);

  Generator& generator_;
  const Tokenizer* tokenizer_;
  std::string model_name_;
  EventLoop& loop_;
  std::function<void(Task)> post_;
  Metrics& metrics_;
  std::unordered_map<uint64_t, std::shared_ptr<Active>> active_;
  uint64_t next_key_ = 0;
  size_t sequences_ = 0;
  size_t prompt_tokens_ = 0;
};

}  // namespace nibble
