#include "server/job_runner.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/log/log.h"
#include "server/request_memory.h"

namespace nibble {
namespace {

// A whole response with more token ids, log-probabilities or pooled values than this is written off the event loop.
constexpr int64_t kMaxQuickEntries = 2000;
constexpr std::array kFinishReasons = {"stop", "length", "tool_calls"};

}  // namespace

struct JobRunner::Choice {
  OutputProcessor processor;
  bool live = true;
  bool begun = false;
  SequenceRecord record;
  size_t replica = 0;
};

struct JobRunner::Active {
  // A prompt counts once, however many choices it has.
  Usage usage() const {
    Usage total;
    for (size_t i = 0; i < choices.size(); ++i) {
      const Usage& one = choices[i].processor.usage();
      total.completion_tokens += one.completion_tokens;
      total.reasoning_tokens += one.reasoning_tokens;
      if (i % choices_per_prompt != 0) continue;
      total.prompt_tokens += one.prompt_tokens;
      total.cached_tokens += one.cached_tokens;
    }
    return total;
  }

  // On any thread. The task that it gives sends the response, on the event loop.
  Task write_whole() {
    try {
      std::vector<ChoiceOutput> outputs;
      for (Choice& choice : choices) outputs.push_back(choice.processor.take());
      HttpResponse response{200, job.writer->whole(outputs, usage())};
      return [response = std::move(response), client = exchange]() mutable { client->respond(std::move(response)); };
    } catch (const std::exception& error) {
      return [failure = to_http_error(error, job.memory.bytes()), client = exchange] { client->fail(failure); };
    }
  }

  void send(const std::string& events) {
    if (events.empty()) return;
    exchange->send(events);
    last_sent = Clock::now();
  }

  const ServedModel& model;
  std::deque<Metrics>& metrics;
  Job job;
  Clock::time_point arrival;
  std::shared_ptr<Exchange> exchange;
  int choices_per_prompt = job.prepared.requests.front().choices;
  int entries_per_token = 0;
  size_t bytes_per_token = memory_per_token(job.prepared);
  std::vector<RequestId> ids;  // one for each prompt
  std::vector<Choice> choices;
  size_t live = 0;
  Clock::time_point submitted = Clock::now();
  Clock::time_point last_sent = submitted;
};

JobRunner::JobRunner(Workers& workers, std::function<void(Task)> post) : workers_(workers), post_(std::move(post)) {}

JobRunner::~JobRunner() {
  while (!active_.empty()) drop(active_.begin()->first, nullptr);
}

void JobRunner::start(ModelList::Entry& model, Job job, Clock::time_point arrival, std::shared_ptr<Exchange> exchange) {
  const uint64_t key = next_key_++;
  const auto active =
      std::make_shared<Active>(model.api.model, model.metrics, std::move(job), arrival, std::move(exchange));
  PreparedRequest& prepared = active->job.prepared;
  const std::optional<int> top =
      std::max(prepared.requests.front().logprobs, prepared.requests.front().prompt_logprobs);
  if (top || prepared.rules.options.keep_tokens) active->entries_per_token = 1 + top.value_or(0);
  active_[key] = active;
  try {
    Outcome& outcome = active->exchange->outcome();
    outcome.model = active->job.model_name;
    outcome.response_id = active->job.id;
    for (const Request& request : prepared.requests) outcome.prompt_tokens += std::ssize(request.prompt);
    std::vector<Submission> all;
    all.reserve(prepared.requests.size());
    for (Request& request : prepared.requests) all.push_back(add_prompt(key, *active, std::move(request)));
    active->ids = active->model.generator.submit_all(std::move(all));
    for (size_t index = 0; Choice & choice : active->choices) {
      choice.replica = active->model.generator.replica_of(active->ids[index++ / active->choices_per_prompt]);
    }
    active->exchange->on_abort([this, key] { drop(key, nullptr); });
  } catch (const std::exception&) {
    drop(key, nullptr);
    throw;
  }
  if (!active->job.stream) return;
  active->exchange->begin_stream();
  disconnect_on_failure(*active->exchange->gone(), [&] { active->send(active->job.writer->first_events()); });
}

void JobRunner::keep_alive(double seconds) {
  std::vector<std::shared_ptr<Active>> silent;
  for (const auto& [key, active] : active_) {
    if (active->job.stream && seconds_between(active->last_sent, Clock::now()) >= seconds) silent.push_back(active);
  }
  for (const std::shared_ptr<Active>& active : silent) {
    disconnect_on_failure(*active->exchange->gone(), [&] { active->send(active->job.writer->keep_alive_events()); });
  }
}

Submission JobRunner::add_prompt(uint64_t key, Active& active, Request request) {
  const int64_t prompt_tokens = std::ssize(request.prompt);
  // The engine may outlive this object, so only the posted task may touch it.
  Listener listener = [this, post = post_, key, first = active.choices.size(),
                       gone = active.exchange->gone()](Progress progress) {
    const size_t index = first + progress.choice;
    try {
      post([this, key, index, gone, progress = std::move(progress)]() mutable {
        disconnect_on_failure(*gone, [&] { advance(key, index, std::move(progress)); });
      });
    } catch (const std::bad_alloc&) {
      *gone = true;  // the reply must not go on with a token missing
    }
  };
  for (int i = 0; i < active.choices_per_prompt; ++i) {
    active.choices.push_back({OutputProcessor(active.job.prepared.rules, prompt_tokens)});
    sequences_ += queue_places(active.model, active.live + 1) - queue_places(active.model, active.live);
    ++active.live;
    prompt_tokens_ += prompt_tokens;
  }
  return {std::move(request), std::move(listener)};
}

void JobRunner::advance(uint64_t key, size_t index, Progress progress) {
  const auto found = active_.find(key);
  if (found == active_.end() || !found->second->choices[index].live) return;
  Active& active = *found->second;
  Choice& choice = active.choices[index];
  const bool engine_goes_on = !progress.finish;
  const int choice_in_prompt = progress.choice;
  try {
    if (progress.finish == Finish::error) throw HttpError(progress.request_at_fault ? 400 : 500, progress.error);
    if (!active.job.stream) active.job.memory.resize(active.job.memory.bytes() + active.bytes_per_token);
    record(active, choice, progress);
    if (!progress.pooled.empty()) active.job.writer->keep_pooled(index, progress.pooled);
    choice.processor.add(std::move(progress));
    if (active.job.stream) {
      active.send(active.job.writer->events(index, choice.processor.take(), choice.processor.usage()));
    }
    const std::optional<FinishReason> reason = choice.processor.finish_reason();
    if (!reason) return;
    active.exchange->outcome().finish_reason = kFinishReasons.at(static_cast<size_t>(*reason));
    if (engine_goes_on) {
      active.model.generator.cancel_choice(active.ids[index / active.choices_per_prompt], choice_in_prompt);
    }
    release(active, choice);
    choice.record.cut_short = reason == FinishReason::length && active.model.task.kind == ModelTask::generate;
    active.metrics[choice.replica].sequence_finished(choice.record);
    if (active.live == 0) complete(key);
  } catch (const std::exception& error) {
    const HttpError failure = to_http_error(error);
    log_warning("request {} failed: {}", printable(active.job.id), printable(failure.what()));
    drop(key, &failure);
  }
}

void JobRunner::record(const Active& active, Choice& choice, const Progress& progress) {
  SequenceRecord& record = choice.record;
  Outcome& outcome = active.exchange->outcome();
  const double now = seconds_between(active.arrival, Clock::now());
  if (!std::exchange(choice.begun, true)) {
    record.prompt_tokens = choice.processor.usage().prompt_tokens;
    record.queued_for = progress.queue_seconds;
    record.started_at = seconds_between(active.arrival, active.submitted) + progress.queue_seconds;
    record.first_token_at = now;
    active.metrics[choice.replica].first_output(record.prompt_tokens, now);
    if (progress.choice == 0) outcome.cached_tokens += progress.cached_tokens;
    outcome.queue_seconds = outcome.queue_seconds.value_or(progress.queue_seconds);
    outcome.first_token_seconds = outcome.first_token_seconds.value_or(now);
  }
  if (progress.token) {
    active.metrics[choice.replica].token(record.output_tokens++ == 0 ? -1 : now - record.last_token_at);
    ++outcome.completion_tokens;
  }
  record.last_token_at = now;
}

void JobRunner::release(Active& active, Choice& choice) {
  choice.live = false;
  sequences_ -= queue_places(active.model, active.live) - queue_places(active.model, active.live - 1);
  --active.live;
  prompt_tokens_ -= choice.processor.usage().prompt_tokens;
}

void JobRunner::complete(uint64_t key) {
  const std::shared_ptr<Active> active = active_.at(key);
  int64_t longest = 0;
  for (const Choice& choice : active->choices) longest = std::max(longest, choice.record.output_tokens);
  active->metrics[active->choices.front().replica].request_finished(longest);

  const Usage usage = active->usage();
  const int64_t tokens = usage.prompt_tokens * active->choices_per_prompt + usage.completion_tokens;
  if (active->job.stream) {
    active->exchange->send(active->job.writer->last_events(usage));
    active->exchange->end_stream();
  } else if (tokens * active->entries_per_token + std::ssize(active->choices) * active->model.task.width <=
             kMaxQuickEntries) {
    active->write_whole()();
  } else {
    workers_.run(Lane::slow, active->exchange->gone(), [job = active, post = post_]() mutable {
      Task send = job->write_whole();
      job.reset();
      post(std::move(send));
    });
  }
  active_.erase(key);
}

void JobRunner::drop(uint64_t key, const HttpError* error) {
  const auto node = active_.extract(key);
  if (node.empty()) return;
  Active& active = *node.mapped();
  for (const RequestId id : active.ids) active.model.generator.cancel(id);
  for (Choice& choice : active.choices) {
    if (!choice.live) continue;
    release(active, choice);
    active.metrics[choice.replica].sequence_failed(error == nullptr);
  }
  if (error == nullptr) return;
  if (!active.job.stream) return active.exchange->fail(*error);
  active.exchange->outcome().status = error->status();
  active.exchange->outcome().reason = error->what();
  active.exchange->send(active.job.writer->error_events(*error));
  active.exchange->end_stream();
}

void JobRunner::fail_all(const HttpError& error) {
  while (!active_.empty()) drop(active_.begin()->first, &error);
}

}  // namespace nibble
