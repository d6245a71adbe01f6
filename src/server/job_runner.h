#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>

#include "server/model_list.h"
#include "server/workers.h"

namespace nibble {

// What so many choices take of the queue. Inputs to pool come by the thousand, and each is soon done.
inline size_t queue_places(const ServedModel& model, size_t choices) {
  constexpr size_t kInputsPerPlace = 16;
  return model.task.kind == ModelTask::generate ? choices : (choices + kInputsPerPlace - 1) / kInputsPerPlace;
}

// Runs the jobs of every API on the engines, and sends their results to clients. For the event loop's thread.
class JobRunner {
 public:
  JobRunner(Workers& workers, std::function<void(Task)> post);
  ~JobRunner();

  // Throws, with nothing sent, if the engine refuses the job.
  void start(ModelList::Entry& model, Job job, Clock::time_point arrival, std::shared_ptr<Exchange> exchange);
  // Shows life on each stream that has been silent for so long.
  void keep_alive(double seconds);
  void fail_all(const HttpError& error);

  size_t jobs() const { return active_.size(); }
  // Both are of the choices that have not finished, which queue_places() counts.
  size_t sequences() const { return sequences_; }
  size_t prompt_tokens() const { return prompt_tokens_; }

 private:
  struct Active;
  struct Choice;

  Submission add_prompt(uint64_t key, Active& active, Request request);
  void advance(uint64_t key, size_t index, Progress progress);
  static void record(const Active& active, Choice& choice, const Progress& progress);
  void release(Active& active, Choice& choice);
  void complete(uint64_t key);
  // With no error, the client has gone.
  void drop(uint64_t key, const HttpError* error);

  Workers& workers_;
  std::function<void(Task)> post_;
  std::unordered_map<uint64_t, std::shared_ptr<Active>> active_;
  uint64_t next_key_ = 0;
  size_t sequences_ = 0;
  size_t prompt_tokens_ = 0;
};

}  // namespace nibble
