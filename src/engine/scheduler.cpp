#include "engine/scheduler.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace nibble {
namespace {

constexpr int kAnyLength = std::numeric_limits<int>::max();
// A prompt that waits for pages is passed only by those so many times shorter.
constexpr int kPassingRatio = 4;

int64_t priority_of(const Sequence& sequence) { return sequence.request().priority; }

// Positions whose logits are still needed must be computed.
std::span<const int32_t> reusable_tokens(const Sequence& sequence) {
  return std::span(sequence.tokens).first(sequence.scores_prompt() ? sequence.shared->scored : sequence.length() - 1);
}

int rows_left(const Sequence& sequence) {
  return sequence.length() - std::max(sequence.computed, sequence.cached) - sequence.rows;
}

// Of a chunk that ends there, not counting a token that it yields.
int scored_rows(const Sequence& sequence, int end) {
  return sequence.scores_prompt() ? std::max(0, std::min(end, sequence.prompt_length() - 1) - sequence.shared->scored)
                                  : 0;
}

}  // namespace

Scheduler::Scheduler(const MemoryPlan& memory, bool prefix_caching)
    : limits_(memory.limits), cache_(memory.layout, memory.pages, prefix_caching) {}

void Scheduler::add(std::shared_ptr<Sequence> sequence) {
  sequence->pages = cache_.new_tables(sequence->request().cache_salt);
  if (sequence->choice == 0) sequence->cached = cache_.find_prefix(sequence->pages, reusable_tokens(*sequence));
  const auto place = std::ranges::upper_bound(line_, priority_of(*sequence), {},
                                              [](const auto& other) { return priority_of(*other); });
  line_.insert(place, std::move(sequence));
}

void Scheduler::retire(Sequence& sequence) {
  if (sequence.running) {
    cache_.publish(sequence.pages,
                   std::span(sequence.tokens).first(std::min<size_t>(sequence.computed, sequence.tokens.size())));
    --running_;
  }
  sequence.done = true;
  cache_.release(sequence.pages);
  line_.erase(std::ranges::find(line_, &sequence, &std::shared_ptr<Sequence>::get));
}

Batch Scheduler::schedule() {
  Budget budget{limits_.tokens, limits_.output_rows};
  const int64_t earlier_preemptions = totals_.preemptions;
  keep_running(budget);
  // After a preemption there is no room for anyone new.
  admitting_ = totals_.preemptions == earlier_preemptions || running_ == 0;
  const Budget held_back{budget.rows / 2, budget.outputs / 2};
  budget = {budget.rows - held_back.rows, budget.outputs - held_back.outputs};
  const int longest_passing = serve_in_order(budget);
  budget = {budget.rows + held_back.rows, budget.outputs + held_back.outputs};
  serve_shortest(budget, longest_passing);
  return launch();
}

void Scheduler::keep_running(Budget& budget) {
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    if (sequence->running) cache_.trim(sequence->pages, sequence->computed);
  }
  auto victim = line_.rbegin();
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    if (sequence->awaits_last_token()) continue;
    while (sequence->running && cache_.extend(sequence->pages, sequence->computed + 1, copies_) <= sequence->computed) {
      preempt(**victim++);
    }
    if (!sequence->running) continue;
    sequence->rows = 1;
    budget = {budget.rows - 1, budget.outputs - 1};
  }
}

int Scheduler::serve_in_order(Budget& budget) {
  for (size_t place = 0; place < line_.size() && budget.rows > 0; ++place) {
    Sequence& sequence = *line_[place];
    if (!sequence.running) {
      if (!may_start(place)) continue;
      if (budget.outputs == 0) break;
      const bool outranks_any = priority_of(sequence) < priority_of(*line_.back());
      if (running_ == limits_.sequences && !outranks_any) return 0;
      if (const std::optional<int64_t> lacking = try_admit(sequence); lacking && !make_way(place, *lacking)) {
        // Once it waits only for those that have passed it, no more may.
        const bool waits_for_earlier =
            std::any_of(line_.begin(), line_.begin() + place, [](const auto& other) { return other->running; });
        return waits_for_earlier && *lacking > pages_behind(place, false) ? rows_left(sequence) / kPassingRatio : 0;
      }
    }
    grant(sequence, budget);
  }
  return kAnyLength;
}

void Scheduler::serve_shortest(Budget& budget, int longest_passing) {
  std::vector<Sequence*> prompts;
  for (size_t place = 0; place < line_.size() && budget.rows > 0; ++place) {
    Sequence& sequence = *line_[place];
    const bool may_pass = running_ < limits_.sequences && may_start(place) && rows_left(sequence) <= longest_passing;
    if (sequence.running ? sequence.rows > 0 && rows_left(sequence) > 0 : may_pass) prompts.push_back(&sequence);
  }
  std::ranges::stable_sort(prompts, {},
                           [](const Sequence* one) { return std::pair(priority_of(*one), rows_left(*one)); });
  for (Sequence* sequence : prompts) {
    if (budget.rows == 0) break;
    if (!sequence->running) admitting_ = admitting_ && budget.outputs > 0 && !try_admit(*sequence);
    if (sequence->running) grant(*sequence, budget);
  }
}

// Every chunk is charged for one output, and one that scores a prompt for each further one.
void Scheduler::grant(Sequence& sequence, Budget& budget) {
  if (sequence.awaits_last_token()) return;
  if (sequence.rows == 0) --budget.outputs;
  int rows = std::min(rows_left(sequence), budget.rows);
  if (sequence.scores_prompt()) {
    const int free_rows = std::max(0, sequence.shared->scored + 1 - sequence.computed - sequence.rows);
    rows = std::min(rows, free_rows + budget.outputs);
    budget.outputs -= std::max(0, rows - free_rows);
  }
  sequence.rows += rows;
  budget.rows -= rows;
}

// Later choices wait for the first to compute the prompt.
bool Scheduler::may_start(size_t place) const {
  const Sequence& sequence = *line_[place];
  return admitting_ && !sequence.awaits_last_token() &&
         (sequence.shared->prefilled || place == 0 || line_[place - 1]->shared != sequence.shared);
}

std::optional<int64_t> Scheduler::try_admit(Sequence& sequence) {
  const bool forked = sequence.computed != 0;
  if (!forked) sequence.computed = cache_.reuse_prefix(sequence.pages, reusable_tokens(sequence));
  int64_t lacking = cache_.pages_missing(sequence.pages, sequence.length()) - cache_.available();
  for (const std::shared_ptr<Sequence>& other : line_) lacking += pages_promised(*other);
  if (lacking > 0 || running_ == limits_.sequences ||
      cache_.extend(sequence.pages, sequence.computed + 1, copies_) <= sequence.computed) {
    if (!forked) preempt(sequence);
    return lacking;
  }
  sequence.running = true;
  sequence.cached = 0;
  ++running_;
  RequestState& shared = *sequence.shared;
  if (!sequence.queue_seconds) sequence.queue_seconds = shared.since_arrival.seconds();
  if (!std::exchange(shared.started, true)) {
    shared.cached_tokens = sequence.computed;
    totals_.prefix_queried_tokens += shared.prompt_length;
    totals_.prefix_hit_tokens += sequence.computed;
  }
  return std::nullopt;
}

// Admits it at the cost of those with a lower priority, if that can be done.
bool Scheduler::make_way(size_t place, int64_t lacking) {
  Sequence& sequence = *line_[place];
  if (running_ == 0) {
    // Only choices that wait with their prompt's pages are in the way, and an empty pool holds any one sequence.
    for (const std::shared_ptr<Sequence>& other : line_) preempt(*other);
    return !try_admit(sequence);
  }
  if (lacking > pages_behind(place, true)) return false;
  for (auto victim = line_.rbegin(); priority_of(**victim) > priority_of(sequence); ++victim) {
    if (!(*victim)->running) continue;
    preempt(**victim);
    if (!try_admit(sequence)) return true;
  }
  return false;
}

// A prompt is admitted only if all of it will fit, though it takes its pages chunk by chunk.
int64_t Scheduler::pages_promised(const Sequence& sequence) const {
  const bool prefills = sequence.running && sequence.length() - sequence.computed > 1;
  return prefills ? cache_.pages_missing(sequence.pages, sequence.length()) : 0;
}

int64_t Scheduler::pages_behind(size_t place, bool only_lower_priority) const {
  int64_t pages = 0;
  for (const std::shared_ptr<Sequence>& other : std::span(line_).subspan(place + 1)) {
    if (!other->running || (only_lower_priority && priority_of(*other) == priority_of(*line_[place]))) continue;
    pages += cache_.pages_held_alone(other->pages) + pages_promised(*other);
  }
  return pages;
}

void Scheduler::preempt(Sequence& sequence) {
  cache_.release(sequence.pages);
  sequence.computed = 0;
  sequence.rows = 0;
  if (!std::exchange(sequence.running, false)) return;
  --running_;
  ++totals_.preemptions;
}

Batch Scheduler::launch() {
  // Windows need more pages for a chunk than they keep. If those are short, the longest chunks shrink.
  std::vector<Sequence*> prompts;
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    if (sequence->rows > 1) prompts.push_back(sequence.get());
  }
  std::ranges::stable_sort(prompts, {}, &Sequence::rows);
  for (Sequence* sequence : prompts) {
    sequence->rows = cache_.extend(sequence->pages, sequence->computed + sequence->rows, copies_) - sequence->computed;
  }

  Batch batch{.step = {.copies = std::exchange(copies_, {})}};
  Step& step = batch.step;
  for (size_t place = 0; place < line_.size(); ++place) {
    Sequence& sequence = *line_[place];
    if (sequence.rows == 0) continue;
    const int end = sequence.computed + std::exchange(sequence.rows, 0);
    const auto known = std::span(sequence.tokens).first(std::min<size_t>(end, sequence.tokens.size()));
    step.add_sequence(known.subspan(sequence.computed), sequence.computed);
    if (end > std::ssize(known)) step.add_fed_row(sequence.output_row);
    sequence.pages.add_to(step);

    const bool yields_token = end == sequence.length();
    const int outputs = scored_rows(sequence, end) + (yields_token ? 1 : 0);
    for (int back = outputs; back > 0; --back)
      step.output_rows.push_back(static_cast<int32_t>(step.tokens.size()) - back);
    batch.chunks.push_back({line_[place], end, outputs, yields_token});

    sequence.computed = end;
    sequence.shared->scored = std::max(sequence.shared->scored, end);
    cache_.publish(sequence.pages, known);
    if (!yields_token) continue;
    ++sequence.uncommitted;
    sequence.output_row = static_cast<int>(step.output_rows.size()) - 1;
    if (!std::exchange(sequence.shared->prefilled, true)) fork_choices(place);
  }
  totals_.count_step(step.tokens.size());
  return batch;
}

// Each has only the prompt's last token left to compute, for logits of its own.
void Scheduler::fork_choices(size_t place) {
  const Sequence& first = *line_[place];
  for (size_t next = place + 1; next < line_.size() && line_[next]->shared == first.shared; ++next) {
    line_[next]->computed = first.prompt_length() - 1;
    cache_.fork(first.pages, line_[next]->computed, line_[next]->pages);
  }
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.running = running_;
  stats.waiting = static_cast<int>(line_.size()) - running_;
  stats.cache_usage = cache_.usage();
  return stats;
}

}  // namespace nibble
