#include "server/job_runner.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "server/choice.h"

namespace nibble {

struct JobRunner::Sequence {
  Choice choice;
  RequestId id = 0;
  bool live = true;
  bool begun = false;
  SequenceRecord record;
};

struct JobRunner::Active {
  Active(Job ready, std::shared_ptr<Exchange> client, const std::string& model_name, const Tokenizer* tokenizer)
      : job(std::move(ready)), exchange(std::move(client)), writer(job, model_name, tokenizer) {}

  // A prompt counts once, however many samples it has.
  Usage usage() const {
    Usage total;
    for (size_t i = 0; i < sequences.size(); ++i) {
      const Usage& one = sequences[i].choice.usage();
      total.completion_tokens += one.completion_tokens;
      total.reasoning_tokens += one.reasoning_tokens;
      if (i % job.samples != 0) continue;
      total.prompt_tokens += one.prompt_tokens;
      total.cached_tokens += one.cached_tokens;
    }
    return total;
  }

  HttpResponse whole_response() {
    try {
      std::vector<Output> outputs;
      for (Sequence& sequence : sequences) outputs.push_back(sequence.choice.take_output());
      return {200, writer.whole(outputs, usage())};
    } catch (const std::exception& error) {
      return to_api_error(error).response();
    }
  }

  Job job;
  std::shared_ptr<Exchange> exchange;
  ResponseWriter writer;
  std::vector<Sequence> sequences;
  size_t finished = 0;
  Clock::time_point submitted = Clock::now();
};

JobRunner::JobRunner(const ServedModel& model, std::string model_name, EventLoop& loop, Metrics& metrics)
    : generator_(model.generator),
      tokenizer_(model.text.has_tokenizer() ? &model.text.tokenizer() : nullptr),
      model_name_(std::move(model_name)),
      loop_(loop),
      post_(loop.poster()),
      metrics_(metrics) {}

JobRunner::~JobRunner() {
  while (!active_.empty()) drop(active_.begin()->first, nullptr);
}

void JobRunner::start(Job job, std::shared_ptr<Exchange> exchange) {
  const uint64_t key = next_key_++;
  const auto active = std::make_shared<Active>(std::move(job), std::move(exchange), model_name_, tokenizer_);
  active_[key] = active;
  try {
    active->sequences.reserve(active->job.requests.size());
    for (size_t index = 0; index < active->job.requests.size(); ++index) {
      Choice choice(active->job, index, tokenizer_);
      // The engine may outlive this object, so only the posted task may touch it.
      Listener listener = [this, post = post_, key, index](Progress progress) {
        post(
            [this, key, index, progress = std::move(progress)]() mutable { advance(key, index, std::move(progress)); });
      };
      const RequestId id = generator_.submit(std::move(active->job.requests[index]), std::move(listener));
      ++sequences_;
      prompt_tokens_ += choice.usage().prompt_tokens;
      active->sequences.push_back({.choice = std::move(choice), .id = id});
    }
  } catch (const std::exception&) {
    drop(key, nullptr);
    throw;
  }
  active->exchange->on_abort([this, key] { drop(key, nullptr); });
  if (active->job.stream) active->exchange->begin_stream();
}

void JobRunner::advance(uint64_t key, size_t choice, Progress progress) {
  const auto found = active_.find(key);
  if (found == active_.end() || !found->second->sequences[choice].live) return;
  Active& active = *found->second;
  Sequence& sequence = active.sequences[choice];
  try {
    if (progress.finish == Finish::error) throw ApiError(progress.request_at_fault ? 400 : 500, progress.error);
    record(active, sequence, progress);
    sequence.choice.add(std::move(progress));
    if (active.job.stream) {
      active.exchange->send(active.writer.events(choice, sequence.choice.take_output(), sequence.choice.usage()));
    }
  } catch (const std::exception& error) {
    const ApiError failure = to_api_error(error);
    log_warning("request {} failed: {}", printable(active.job.id), printable(failure.what()));
    return drop(key, &failure);
  }
  if (!sequence.choice.finished()) return;
  release(sequence);
  sequence.record.finish_reason = sequence.choice.finish_reason();
  metrics_.sequence_finished(sequence.record);
  if (++active.finished == active.sequences.size()) complete(key);
}

void JobRunner::record(const Active& active, Sequence& sequence, const Progress& progress) {
  SequenceRecord& record = sequence.record;
  const double now = seconds_between(active.job.arrival, Clock::now());
  if (!std::exchange(sequence.begun, true)) {
    record.prompt_tokens = sequence.choice.usage().prompt_tokens;
    record.queued_for = progress.queue_seconds;
    record.started_at = seconds_between(active.job.arrival, active.submitted) + progress.queue_seconds;
    record.first_token_at = now;
    metrics_.first_output(record.prompt_tokens, now);
  }
  if (progress.token) metrics_.token(record.output_tokens++ == 0 ? -1 : now - record.last_token_at);
  record.last_token_at = now;
}

void JobRunner::release(Sequence& sequence) {
  sequence.live = false;
  generator_.cancel(sequence.id);
  --sequences_;
  prompt_tokens_ -= sequence.choice.usage().prompt_tokens;
}

void JobRunner::complete(uint64_t key) {
  const std::shared_ptr<Active> active = std::move(active_.extract(key).mapped());
  int64_t longest = 0;
  for (const Sequence& sequence : active->sequences) longest = std::max(longest, sequence.record.output_tokens);
  metrics_.request_finished(longest);

  const Job& job = active->job;
  const Usage usage = active->usage();
  constexpr int64_t kMaxQuickEntries = 2000;
  const int64_t entries = (usage.prompt_tokens * job.samples + usage.completion_tokens) *
                          (1 + std::max(job.logprobs, job.prompt_logprobs).value_or(job.token_ids ? 0 : -1));
  if (job.stream) {
    active->exchange->send(active->writer.last_events(usage));
    active->exchange->end_stream();
  } else if (entries <= kMaxQuickEntries) {
    active->exchange->respond(active->whole_response());
  } else {
    loop_.offload(Lane::slow, [active, post = post_] {
      post([exchange = std::move(active->exchange), response = active->whole_response()]() mutable {
        exchange->respond(std::move(response));
      });
    });
  }
}

void JobRunner::drop(uint64_t key, const ApiError* error) {
  const auto node = active_.extract(key);
  if (node.empty()) return;
  Active& active = *node.mapped();
  for (Sequence& sequence : active.sequences) {
    if (!sequence.live) continue;
    release(sequence);
    metrics_.sequence_failed(error == nullptr);
  }
  if (error == nullptr) return;
  if (!active.job.stream) return active.exchange->respond(error->response());
  active.exchange->send(ResponseWriter::error_events(error->response().body));
  active.exchange->end_stream();
}

void JobRunner::fail_all(const ApiError& error) {
  while (!active_.empty()) drop(active_.begin()->first, &error);
}

}  // namespace nibble
