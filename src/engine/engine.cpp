#include "engine/engine.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/numbers.h"

namespace nibble {
namespace {

bool must_not_stop(const Sequence& sequence) { return sequence.generated() < sequence.request.min_tokens; }

Draw draw_of(const Sequence& sequence) {
  return {sequence.request.sampling, sequence.tokens, sequence.prompt_length, sequence.seed};
}

}  // namespace

Engine::Engine(Forward& model, ThreadPool& pool, const MemoryPlan& memory, const EngineOptions& options)
    : model_(model),
      pool_(pool),
      options_(options),
      context_(memory.limits.context),
      scheduler_(memory, options.share_prefixes),
      samplers_(pool.size()),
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
  return stats;
}

void Engine::check(const Request& request) const {
  const int64_t length = std::ssize(request.prompt);
  if (length == 0) fail("the prompt is empty");
  if (request.max_tokens < 0) fail("max_tokens is {}, but must not be negative", request.max_tokens);
  if (length + request.max_tokens > context_) {
    fail("this model's maximum context length is {} tokens, but the prompt has {} and {} more were asked for", context_,
         length, request.max_tokens);
  }
  const auto check_token = [&](int32_t token, std::string_view place) {
    if (token < 0 || token >= options_.vocab) {
      fail("token {} in {} is outside the vocabulary of {}", token, place, options_.vocab);
    }
  };
  for (const int32_t token : request.prompt) check_token(token, "the prompt");
  for (const auto& [token, bias] : request.sampling.logit_bias) check_token(token, "logit_bias");
}

RequestId Engine::submit(Request request, Listener listener) {
  check(request);
  const std::scoped_lock lock(mutex_);
  ++last_id_;
  for (int choice = 0; choice < request.choices; ++choice) {
    auto sequence = std::make_shared<Sequence>();
    sequence->id = last_id_;
    sequence->choice = choice;
    sequence->tokens = request.prompt;
    sequence->prompt_length = static_cast<int>(sequence->tokens.size());
    sequence->request = request;
    if (!request.filters.empty()) sequence->filter = request.filters[choice];
    sequence->listener = listener;
    sequence->seed = request.sampling.seed.value_or(mix_bits(mix_bits(options_.seed) + last_id_)) + choice;
    arrivals_.push_back(std::move(sequence));
  }
  mail_.notify_one();
  return last_id_;
}

void Engine::cancel_choice(RequestId id, int choice) {
  const std::scoped_lock lock(mutex_);
  cancellations_.emplace_back(id, choice);
  mail_.notify_one();
}

bool Engine::take_mail(bool wait) {
  std::vector<std::pair<RequestId, int>> cancellations;
  bool stopping = false;
  {
    std::unique_lock lock(mutex_);
    stats_ = scheduler_.stats();
    if (wait) mail_.wait(lock, [&] { return stopping_ || !arrivals_.empty() || !cancellations_.empty(); });
    for (std::shared_ptr<Sequence>& sequence : arrivals_) scheduler_.add(std::move(sequence));
    arrivals_.clear();
    stats_ = scheduler_.stats();
    cancellations.swap(cancellations_);
    stopping = stopping_;
  }
  for (const auto& [id, choice] : cancellations) {
    for (const std::shared_ptr<Sequence>& sequence : scheduler_.all()) {
      if (sequence->id != id || (choice != kEveryChoice && sequence->choice != choice)) continue;
      scheduler_.retire(*sequence);
      sequence->listener = nullptr;
    }
  }
  return !stopping;
}

void Engine::work() {
  std::string cause = "the engine is shutting down";
  try {
    run_steps();
  } catch (const std::exception& error) {
    cause = fmt::format("the engine failed: {}", error.what());
    log_error("{}", cause);
    healthy_ = false;
  }
  for (bool more = true; more;) {
    more = take_mail(scheduler_.idle() && outbox_.empty());
    for (const std::shared_ptr<Sequence>& sequence : scheduler_.all()) end(sequence, cause);
    deliver();
  }
}

// While a GPU runs one step, this thread reports the one before and plans the next.
void Engine::run_steps() {
  Batch batch;
  for (bool more = true; more;) {
    Step step = scheduler_.launch(batch);
    if (batch.empty()) {
      deliver();
      more = take_mail(scheduler_.idle());
      batch = scheduler_.plan();
      continue;
    }
    if (!model_.overlaps()) deliver();
    step.draws = draws_of(batch);
    model_.start(step, std::ranges::any_of(batch, [&](const Turn& turn) { return needs_logits(turn); }));
    deliver();
    more = take_mail(false);
    std::vector<Row> rows = rows_of(batch);
    Batch next = scheduler_.plan();

    const StepOutput output = model_.finish();
    const auto vocab = static_cast<size_t>(output.logits.empty() ? 0 : options_.vocab);
    const auto decide_row = [&](int64_t row, int thread) {
      decide(rows[row], output.best[row], output.logits.subspan(row * vocab, vocab), samplers_[thread]);
    };
    if (vocab == 0 || rows.size() == 1) {
      for (int64_t row = 0; row < std::ssize(rows); ++row) decide_row(row, 0);
    } else {
      pool_.for_each(std::ssize(rows), decide_row);
    }
    conclude(batch, rows);
    batch = std::move(next);
  }
}

// This depends on the sequence alone, so that a seed gives the same tokens in any company.
bool Engine::device_chooses(const Sequence& sequence) const {
  const Request& request = sequence.request;
  return !sequence.filter && !must_not_stop(sequence) && !adjusts_logits(request.sampling) &&
         (is_greedy(request.sampling) || model_.draws_tokens());
}

bool Engine::needs_logits(const Turn& turn) const {
  if (turn.outputs > (turn.yields_token ? 1 : 0)) return true;
  return turn.yields_token && (turn.sequence->request.logprobs || !device_chooses(*turn.sequence));
}

std::vector<TokenDraw> Engine::draws_of(const Batch& batch) const {
  std::vector<TokenDraw> draws;
  for (const Turn& turn : batch) {
    draws.resize(draws.size() + turn.outputs);
    if (turn.yields_token && device_chooses(*turn.sequence)) draws.back() = device_draw(draw_of(*turn.sequence));
  }
  if (std::ranges::all_of(draws, [](const TokenDraw& draw) { return draw.temperature == 0; })) draws.clear();
  return draws;
}

std::vector<Engine::Row> Engine::rows_of(const Batch& batch) {
  std::vector<Row> rows;
  for (const Turn& turn : batch) {
    Sequence& sequence = *turn.sequence;
    for (int position = turn.end_position() - turn.outputs; position < turn.end_position(); ++position) {
      rows.push_back({&sequence, position});
    }
    if (!turn.yields_token) continue;
    rows.back().yields_token = true;
    try {
      if (sequence.filter && !sequence.done) rows.back().allowed = sequence.filter->allowed();
    } catch (const Error& error) {
      rows.back().error = error.what();
      rows.back().request_at_fault = true;
    }
  }
  return rows;
}

void Engine::decide(Row& row, const BestToken& best, std::span<const float> logits, Sampler& sampler) const {
  const Sequence& sequence = *row.sequence;
  const Request& request = sequence.request;
  if (sequence.done || !row.error.empty()) return;
  if (best.token == kNonFiniteLogits) {
    row.error =
        fmt::format("the model gave non-finite logits at position {}. `nibble check --deep` finds the weights at fault",
                    row.position);
    return;
  }
  if (!row.yields_token) {
    row.result =
        sampler.score(logits, sequence.tokens[row.position + 1], std::min(*request.prompt_logprobs, options_.vocab));
    return;
  }
  if (request.max_tokens == 0) return;
  row.result.token = best.token;
  try {
    if (!device_chooses(sequence)) {
      Draw draw = draw_of(sequence);
      draw.allowed = row.allowed;
      if (must_not_stop(sequence)) draw.forbidden = request.stop_tokens;
      row.result.token = sampler.sample(logits, draw);
    }
    if (request.logprobs) {
      row.result = sampler.score(logits, row.result.token, std::min(*request.logprobs, options_.vocab));
    }
  } catch (const Error& error) {
    row.error = error.what();
    row.request_at_fault = true;
  }
}

void Engine::conclude(const Batch& batch, std::vector<Row>& rows) {
  auto row = rows.begin();
  for (const Turn& turn : batch) {
    for (const auto last = row + turn.outputs; row != last; ++row) {
      if (turn.sequence->done) continue;
      if (!row->error.empty()) {
        end(turn.sequence, std::move(row->error), row->request_at_fault);
      } else if (row->yields_token) {
        advance(turn.sequence, *row);
      } else {
        turn.sequence->opening.prompt.push_back(std::move(row->result));
      }
    }
  }
}

void Engine::advance(const std::shared_ptr<Sequence>& sequence, Row& row) {
  const Request& request = sequence->request;
  Progress progress = std::exchange(sequence->opening, {});
  sequence->awaits_token = false;
  if (request.max_tokens > 0) {
    const int32_t token = row.result.token;
    sequence->tokens.push_back(token);
    progress.token = std::move(row.result);
    if (std::ranges::count(request.stop_tokens, token) != 0) progress.finish = Finish::stop_token;
  }
  if (!progress.finish && sequence->generated() >= request.max_tokens) progress.finish = Finish::length;
  try {
    if (sequence->filter && !progress.finish) sequence->filter->accept(sequence->tokens.back());
  } catch (const Error& error) {
    return end(sequence, error.what(), true);
  }
  if (progress.finish) scheduler_.retire(*sequence);
  outbox_.emplace_back(sequence, std::move(progress));
}

void Engine::end(const std::shared_ptr<Sequence>& sequence, std::string error, bool request_at_fault) {
  scheduler_.retire(*sequence);
  outbox_.emplace_back(
      sequence, Progress{.finish = Finish::error, .error = std::move(error), .request_at_fault = request_at_fault});
}

void Engine::deliver() {
  if (outbox_.empty()) return;
  {
    // Whoever hears that a request is over finds its pages free.
    const std::scoped_lock lock(mutex_);
    stats_ = scheduler_.stats();
  }
  for (auto& [sequence, progress] : outbox_) {
    progress.choice = sequence->choice;
    const bool last = progress.finish.has_value();
    if (sequence->listener) sequence->listener(std::move(progress));
    if (last) sequence->listener = nullptr;
  }
  outbox_.clear();
}

}  // namespace nibble
