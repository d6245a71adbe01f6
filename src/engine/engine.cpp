#include "engine/engine.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "base/error.h"
#include "base/log/log.h"
#include "base/numbers.h"

namespace nibble {
namespace {

// How long a step waits for masks. A GPU is busy for about as long in any case.
constexpr std::chrono::milliseconds kMaxMaskWait(2);
constexpr std::string_view kDeepCheckAdvice = "`nibble check --deep` finds the weights at fault";

ScoredToken scored_token(const StepOutput& output, const SamplingRow& row, size_t index) {
  const SampledToken& sampled = output.tokens[index];
  ScoredToken scored{sampled.token, sampled.logprob, sampled.rank};
  for (const TopLogprob& top : output.top_logprobs.subspan(row.first_logprob, std::max(row.logprobs, 0))) {
    scored.top.push_back({top.token, top.logprob});
  }
  return scored;
}

// A copy, as ending a sequence changes the scheduler's list.
template <class Predicate>
std::vector<std::shared_ptr<Sequence>> sequences_that(const Scheduler& scheduler, const Predicate& matches) {
  std::vector<std::shared_ptr<Sequence>> found;
  std::ranges::copy_if(scheduler.sequences(), std::back_inserter(found),
                       [&](const auto& one) { return matches(*one); });
  return found;
}

}  // namespace

void check_request(const Request& request, const Generator& generator) {
  const int64_t length = std::ssize(request.prompt);
  if (length == 0) fail("the prompt is empty");
  if (request.choices < 1) fail("n is {}, but must be at least 1", request.choices);
  if (request.max_tokens < 0) fail("max_tokens is {}, but must not be negative", request.max_tokens);
  if (length + request.max_tokens > generator.max_context()) {
    fail("this model's maximum context length is {} tokens, but the prompt has {} and {} more were asked for",
         generator.max_context(), length, request.max_tokens);
  }
  const auto check_token = [vocab = generator.vocab_size()](int32_t token, std::string_view place) {
    if (token < 0 || token >= vocab) fail("token {} in {} is outside the vocabulary of {}", token, place, vocab);
  };
  for (const int32_t token : request.prompt) check_token(token, "the prompt");
  for (const auto& [token, bias] : request.sampling.logit_bias) check_token(token, "logit_bias");
}

Engine::Engine(ModelRunner& model, const MemoryPlan& memory, const EngineOptions& options)
    : model_(model),
      options_(options),
      context_(memory.limits.context),
      stages_(static_cast<int>(memory.stages.size())),
      decodes_together_(memory.offloads() || options.speculation),
      scheduler_(memory, options.prefix_caching),
      images_(options.encode_image, memory.tower),
      speculator_(options.speculation, model, scheduler_, options.vocab),
      builder_(options.vocab),
      watchdog_(std::chrono::duration<double>(options.step_timeout), [this] { give_up_on_step(); }),
      thread_([this] { work(); }) {}

Engine::~Engine() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  mail_.notify_one();
  thread_.join();
}

EngineStats Engine::stats() const {
  const std::scoped_lock lock(mutex_);
  EngineStats stats = stats_;
  stats.waiting += static_cast<int>(arrivals_.size());
  stats.loaded = !failure_;
  return stats;
}

std::optional<EngineFailure> Engine::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

RequestId Engine::submit(Request request, Listener listener) {
  check_request(request, *this);
  const auto shared = std::make_shared<RequestState>();
  shared->prompt_length = static_cast<int>(request.prompt.size());
  std::vector<std::shared_ptr<Sequence>> choices;
  for (int choice = 0; choice < request.choices; ++choice) {
    Sequence& sequence = *choices.emplace_back(std::make_shared<Sequence>(Sequence{shared, choice}));
    sequence.tokens = choice == 0 ? std::exchange(request.prompt, {}) : choices.front()->tokens;
    if (!request.filters.empty()) sequence.filter = std::move(request.filters[choice]);
  }
  shared->request = std::move(request);
  shared->listener = std::move(listener);

  const std::scoped_lock lock(mutex_);
  shared->id = std::exchange(next_id_, next_id_ + choices.size());
  for (std::shared_ptr<Sequence>& sequence : choices) {
    sequence->seed = shared->request.sampling.seed.value_or(mix_bits(options_.seed) + shared->id) + sequence->choice;
    arrivals_.push_back(std::move(sequence));
  }
  mail_.notify_one();
  return shared->id;
}

void Engine::post(const Cancellation& cancellation) {
  const std::scoped_lock lock(mutex_);
  cancellations_.push_back(cancellation);
  mail_.notify_one();
}

bool Engine::take_mail(bool wait) {
  std::vector<std::shared_ptr<Sequence>> arrivals;
  std::vector<Cancellation> cancellations;
  bool stopping = false;
  {
    std::unique_lock lock(mutex_);
    stats_ = current_stats();
    if (wait) mail_.wait(lock, [&] { return stopping_ || !arrivals_.empty() || !cancellations_.empty(); });
    stats_.waiting += static_cast<int>(arrivals_.size());
    arrivals.swap(arrivals_);
    cancellations.swap(cancellations_);
    stopping = stopping_;
  }
  for (std::shared_ptr<Sequence>& sequence : arrivals) scheduler_.add(std::move(sequence));
  for (const Cancellation& cancellation : cancellations) {
    const auto is_meant = [&](const Sequence& one) {
      return one.shared->id == cancellation.id && one.choice == cancellation.choice.value_or(one.choice);
    };
    for (const std::shared_ptr<Sequence>& sequence : sequences_that(scheduler_, is_meant)) scheduler_.retire(*sequence);
  }
  return !stopping;
}

void Engine::work() {
  std::string cause = "the engine is shutting down";
  try {
    if (stages_ > 1) {
      run_pipeline();
    } else {
      run_steps();
    }
  } catch (const std::exception& error) {
    watchdog_.end();
    cause = fmt::format("{} failed: {}", options_.name, error.what());
    report_failure({cause});
  }
  for (bool more = true; more;) {
    more = take_mail(scheduler_.sequences().empty() && outbox_.empty());
    while (!scheduler_.sequences().empty()) fail_request(*scheduler_.sequences().front()->shared, cause);
    deliver();
  }
}

// A GPU never waits for this thread. A step is sent while the one before still runs, and takes that one's tokens on the
// device. What its rows want back follows once those tokens are committed, as grammars and penalties depend on them.
//
// Drafts are the exception: a step that has them follows the commit of the last one, and its own comes before the next.
void Engine::run_steps() {
  Batch in_flight;
  while (take_mail(scheduler_.sequences().empty() && in_flight.empty())) {
    watchdog_.begin();
    if (in_flight.has_drafts()) commit(in_flight);
    if (const int drafts = speculator_.choose(); drafts != 0) {
      commit(in_flight);
      speculator_.ask(drafts);
    }
    Batch batch = scheduler_.schedule(options_.paces_steps ? &pacer_ : nullptr);
    for (const AdapterLoad& load : batch.adapter_loads) options_.load_adapter(load);
    resume_late_sequences(batch.empty() && in_flight.empty());
    start_first_masks(batch);
    images_.feed(batch);
    speculator_.draft(batch);
    if (!batch.empty()) model_.forward(batch.step);
    images_.reclaim(batch.step);
    commit(in_flight);
    deliver();
    if (!batch.empty()) {
      sample(batch);
      if (model_.asynchronous() && !batch.has_drafts()) speculator_.follow(batch);
    }
    in_flight = std::move(batch);
    if (!model_.asynchronous()) commit(in_flight);
    deliver();
    watchdog_.end();
  }
}

// This thread runs the last stage, on the oldest step, while each of the others works on a later one.
void Engine::run_pipeline() {
  std::deque<Batch> in_flight;
  const auto finish_all_but = [&](size_t steps) {
    for (; in_flight.size() > steps; in_flight.pop_front()) {
      watchdog_.begin();
      model_.forward(in_flight.front().step);
      sample(in_flight.front());
      commit(in_flight.front());
      deliver();
    }
    watchdog_.end();
  };
  while (take_mail(scheduler_.sequences().empty() && in_flight.empty())) {
    watchdog_.begin();
    if (const int drafts = in_flight.empty() ? speculator_.choose() : 0; drafts != 0) speculator_.ask(drafts);
    Batch batch = scheduler_.schedule(options_.paces_steps ? &pacer_ : nullptr, decodes_together_ ? 1 : stages_);
    // A step in flight may still use the slot's last adapter, though its sequence has gone.
    for (const AdapterLoad& load : batch.adapter_loads) {
      finish_all_but(0);
      watchdog_.begin();
      options_.load_adapter(load);
    }
    resume_late_sequences(batch.empty() && in_flight.empty());
    if (batch.empty()) {
      finish_all_but(in_flight.empty() ? 0 : in_flight.size() - 1);
      continue;
    }
    start_first_masks(batch);
    images_.feed(batch);
    speculator_.draft(batch);
    model_.start(batch.step);
    images_.reclaim(batch.step);  // only the first stage embeds
    const bool drains = decodes_together_ && std::ranges::any_of(batch.chunks, &Chunk::yields_token);
    in_flight.push_back(std::move(batch));
    deliver();
    finish_all_but(drains ? 0 : stages_ - 1);
  }
  finish_all_but(0);  // or a stage would wait for ever to hand on its step
}

// Nothing on the host can interrupt a device, so this thread is lost, and the process with it.
void Engine::give_up_on_step() {
  const int awaited = model_.awaited_stage();
  const std::string culprit =
      stages_ > 1 ? fmt::format("stage {}", awaited == kAbsent ? stages_ - 1 : awaited) : "a device or a rank";
  const std::string cause = fmt::format(
      "{} failed: a step has taken more than {} s, so {} is stuck. If it is only slow, raise --step-timeout",
      options_.name, options_.step_timeout, culprit);
  report_failure({cause, true});
  exit_deadline_.start(cause);
}

void Engine::report_failure(const EngineFailure& failure) {
  log_error("{}", failure.cause);
  const std::scoped_lock lock(mutex_);
  failure_ = failure;
  healthy_ = false;
}

// A fault or a lack of memory in one request's work ends that request alone.
template <class Work>
bool Engine::on_behalf_of(const RequestState& request, const Work& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    fail_request(request, error.what(), true);
  } catch (const std::bad_alloc&) {
    fail_request(request, "the server is out of memory");
  } catch (const std::system_error& error) {
    fail_request(request, fmt::format("the server cannot start a thread: {}", error.what()));
  }
  return false;
}

// Not on arrival, as requests that wait would hold up those that run.
void Engine::start_first_masks(const Batch& batch) {
  for (const Chunk& chunk : batch.chunks) {
    Sequence& sequence = *chunk.sequence;
    if (!sequence.filter || std::exchange(sequence.masks_started, true)) continue;
    on_behalf_of(*sequence.shared, [&] { sequence.mask = mask_workers_.start(sequence.filter, std::nullopt); });
  }
}

void Engine::resume_late_sequences(bool wait) {
  const auto deadline = std::chrono::steady_clock::now() + (wait ? kMaxMaskWait : std::chrono::milliseconds(0));
  std::erase_if(late_, [&](const std::shared_ptr<Sequence>& sequence) {
    sequence->mask_is_late = !sequence->done && !sequence->has_mask_by(deadline);
    return !sequence->mask_is_late;
  });
}

// A grammar or a penalty depends on the token before, so such a sequence has one row sampled at a time. The others have
// all of theirs at once. Nothing then has to be undone when a draft is refused.
void Engine::sample(Batch& batch, bool again) {
  builder_.clear();
  const auto deadline = std::chrono::steady_clock::now() + kMaxMaskWait;
  for (Chunk& chunk : batch.chunks) {
    Sequence& sequence = *chunk.sequence;
    const int scores_end = chunk.end_position - (chunk.yields_token ? 1 : 0);
    for (int position = chunk.end_position - chunk.outputs; position < scores_end; ++position) {
      if (again) {
        builder_.add_unused();
      } else {
        builder_.add_score(sequence.tokens[position + 1], *sequence.request().prompt_logprobs);
      }
    }
    for (int row = 0; chunk.yields_token && row <= chunk.drafts; ++row) {
      const bool due = chunk.open && row == chunk.sampled && (row == chunk.taken || !sequence.samples_in_order());
      if (due && add_next_token(chunk, deadline)) {
        ++chunk.sampled;
      } else {
        builder_.add_unused();
      }
    }
  }
  model_.sample(builder_.sampling());
}

// False if it added no row. A sequence whose mask is late loses the row, and sits steps out until the mask is there.
bool Engine::add_next_token(Chunk& chunk, std::chrono::steady_clock::time_point deadline) {
  Sequence& sequence = *chunk.sequence;
  if (sequence.done) return false;
  if (sequence.request().max_tokens == 0) {
    builder_.add_unused();
    return true;
  }
  if (sequence.filter && !sequence.has_mask_by(deadline)) {
    if (chunk.taken == 0) Scheduler::take_back(sequence);
    sequence.mask_is_late = true;
    late_.push_back(chunk.sequence);
    return false;
  }
  return on_behalf_of(*sequence.shared, [&] {
    builder_.add_next_token(sequence, sequence.filter ? sequence.mask.get() : std::span<const uint32_t>(),
                            chunk.sampled - chunk.taken);
  });
}

// Takes in what the batch's step gave, and leaves the batch empty.
void Engine::commit(Batch& batch) {
  if (batch.empty()) return;
  if (const StepOutput output = model_.output(); !output.pooled.empty()) {
    commit_pooled(batch, output.pooled);
  } else {
    for (bool more = commit_tokens(batch, output, false); more; more = commit_tokens(batch, model_.output(), true)) {
      sample(batch, true);
    }
    speculator_.follow(batch);
    // On a GPU, a step that was sent early starts when the one before it ends.
    const double seconds = std::exchange(since_commit_, {}).seconds();
    speculator_.learn(batch, seconds);
    // A tower's time says nothing of the model's.
    if (batch.step.image_rows.empty()) pacer_.record(batch.step, std::min(seconds, batch.age.seconds()));
  }
  batch = {};
}

void Engine::commit_pooled(const Batch& batch, std::span<const float> rows) {
  const size_t width = rows.size() / batch.step.output_rows.size();
  for (const Chunk& chunk : batch.chunks) {
    if (!chunk.yields_token) continue;
    const std::span<const float> row = std::exchange(rows, rows.subspan(width)).first(width);
    if (chunk.sequence->done) continue;
    if (std::ranges::all_of(row, [](float value) { return std::isfinite(value); })) {
      on_behalf_of(*chunk.sequence->shared, [&] { advance(chunk.sequence, {.pooled = {row.begin(), row.end()}}); });
    } else {
      fail_request(*chunk.sequence->shared, fmt::format("the model gave non-finite values. {}", kDeepCheckAdvice));
    }
  }
}

bool Engine::commit_tokens(Batch& batch, const StepOutput& output, bool again) {
  size_t row = 0;
  for (Chunk& chunk : batch.chunks) {
    RequestState& shared = *chunk.sequence->shared;
    const int scores_end = chunk.end_position - (chunk.yields_token ? 1 : 0);
    // The prompt's scores also serve the other choices.
    for (int position = chunk.end_position - chunk.outputs; position < scores_end; ++position, ++row) {
      if (again || !is_finite(*chunk.sequence, output.tokens[row], position)) continue;
      on_behalf_of(shared,
                   [&] { shared.prompt_scores.push_back(scored_token(output, builder_.sampling().rows[row], row)); });
    }
    if (!chunk.yields_token) continue;
    take_tokens(batch, chunk, output, row);
    row += 1 + chunk.drafts;
  }
  return std::ranges::any_of(batch.chunks, &Chunk::open);
}

// Of the rows that were sampled, as far as each draft is accepted. The chunk stays open if the last one was.
void Engine::take_tokens(const Batch& batch, Chunk& chunk, const StepOutput& output, size_t first_row) {
  Sequence& sequence = *chunk.sequence;
  chunk.open = chunk.open && chunk.taken < chunk.sampled && !sequence.done;
  for (; chunk.open && chunk.taken < chunk.sampled; ++chunk.taken) {
    const size_t row = first_row + chunk.taken;
    bool accepted = false;
    if (is_finite(sequence, output.tokens[row], chunk.end_position - 1 + chunk.taken)) {
      on_behalf_of(*sequence.shared, [&] {
        ScoredToken token = scored_token(output, builder_.sampling().rows[row], row);
        if (chunk.taken != 0) scheduler_.keep_draft(sequence);
        accepted = speculator_.accepts(batch, chunk, token.token);
        advance(chunk.sequence, {.token = std::move(token), .drafted = accepted});
      });
    }
    chunk.accepted += accepted ? 1 : 0;
    chunk.open = accepted && !sequence.done;
  }
}

// If not, that fails the request.
bool Engine::is_finite(const Sequence& sequence, const SampledToken& token, int position) {
  if (token.token != kNonFiniteLogits) return true;
  fail_request(*sequence.shared,
               fmt::format("the model gave non-finite logits at position {}. {}", position, kDeepCheckAdvice));
  return false;
}

void Engine::advance(const std::shared_ptr<Sequence>& sequence, Progress progress) {
  const Request& request = sequence->request();
  progress.choice = sequence->choice;
  if (sequence->generated() == 0) {
    RequestState& shared = *sequence->shared;
    progress.prompt = request.choices == 1 ? std::move(shared.prompt_scores) : shared.prompt_scores;
    progress.cached_tokens = shared.cached_tokens;
    progress.queue_seconds = *sequence->queue_seconds;
  }
  --sequence->uncommitted;
  if (request.max_tokens == 0) progress.token.reset();
  if (progress.token) {
    sequence->tokens.push_back(progress.token->token);
    if (std::ranges::count(request.stop_tokens, progress.token->token) != 0) progress.finish = Finish::stop_token;
  }
  if (!progress.finish && sequence->generated() >= request.max_tokens) progress.finish = Finish::length;
  if (sequence->filter && !progress.finish) {
    sequence->mask = mask_workers_.start(sequence->filter, sequence->tokens.back());
  }
  if (progress.token) speculator_.advance(*sequence, progress.finish.has_value());
  if (outbox_.emplace_back(sequence, std::move(progress)).second.finish) scheduler_.retire(*sequence);
}

void Engine::fail_request(const RequestState& request, const std::string& error, bool request_at_fault) {
  for (const auto& sequence :
       sequences_that(scheduler_, [&](const Sequence& one) { return one.shared.get() == &request; })) {
    scheduler_.retire(*sequence);
    outbox_.emplace_back(
        sequence,
        Progress{
            .choice = sequence->choice, .finish = Finish::error, .error = error, .request_at_fault = request_at_fault});
  }
}

EngineStats Engine::current_stats() const {
  EngineStats stats = scheduler_.stats();
  stats.drafts = speculator_.stats();
  stats.encoded_images = images_.encoded();
  return stats;
}

void Engine::deliver() {
  {
    // Whoever hears that a request is over finds its pages free.
    const std::scoped_lock lock(mutex_);
    stats_ = current_stats();
  }
  // A listener that cannot pass on a token hears next that its request has failed.
  for (size_t index = 0; index < outbox_.size(); ++index) {
    const std::shared_ptr<RequestState> shared = outbox_[index].first->shared;
    on_behalf_of(*shared, [&] { shared->listener(std::move(outbox_[index].second)); });
  }
  outbox_.clear();
}

}  // namespace nibble
