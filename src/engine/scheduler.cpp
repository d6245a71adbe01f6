#include "engine/scheduler.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/cache/request_keys.h"
#include "engine/images/image_layout.h"
#include "plan/adapters/adapter.h"

namespace nibble {
namespace {

constexpr int kAnyLength = std::numeric_limits<int>::max();
// A prompt that waits for pages is passed only by those so many times shorter.
constexpr int kPassingRatio = 4;
constexpr int kMaxFailedAdmissions = 8;  // in a step, as each looks up a whole prefix
constexpr int kTileRows = 128;           // a GPU's products cost the same for a part of so many rows as for all

int64_t priority_of(const Sequence& sequence) { return sequence.request().priority; }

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
    : limits_(memory.limits),
      whole_prompts_(memory.whole_prompts),
      recurrent_(memory.layout.state_pages != 0),
      pipelined_(memory.pipelined()),
      image_rows_(memory.tower.spare_rows()),
      cache_(memory.layout, memory.pages, prefix_caching && !whole_prompts_, memory.host_pages),
      adapters_(memory.adapter_slots) {
  limits_.tokens -= image_rows_;
}

// Positions whose logits are still needed must be computed.
std::span<const int32_t> Scheduler::reusable_tokens(const Sequence& sequence) const {
  return cache_.tokens_behind(sequence.tokens,
                              sequence.scores_prompt() ? sequence.shared->scored : sequence.length() - 1);
}

void Scheduler::add(std::shared_ptr<Sequence> sequence) {
  sequence->pages = cache_.new_tables(salt_of(sequence->request()), sequence->request().images);
  if (sequence->choice == 0) sequence->cached = cache_.find_prefix(sequence->pages, reusable_tokens(*sequence));
  const auto place = std::ranges::upper_bound(line_, priority_of(*sequence), {},
                                              [](const auto& other) { return priority_of(*other); });
  line_.insert(place, std::move(sequence));
}

void Scheduler::retire(Sequence& sequence) {
  if (sequence.running) {
    cache_.publish(sequence.pages, cache_.tokens_behind(sequence.tokens, sequence.computed));
    --running_;
    adapters_.release(sequence.adapter_slot);
  }
  sequence.done = true;
  cache_.release(sequence.pages);
  line_.erase(std::ranges::find(line_, &sequence, &std::shared_ptr<Sequence>::get));
}

Batch Scheduler::schedule(const StepPacer* pacer, int micro_batches) {
  budget_ = {limits_.tokens, limits_.output_rows};
  const int64_t earlier_preemptions = totals_.preemptions;
  if (pipelined_) deal_micro_batch(micro_batches);
  keep_running();
  // After a preemption there is no room for anyone new.
  admitting_ = totals_.preemptions == earlier_preemptions || running_ == 0;
  promised_pages_ = 0;
  for (const std::shared_ptr<Sequence>& sequence : line_) promised_pages_ += pages_promised(*sequence);
  grant_drafts();
  if (pacer != nullptr) pace(*pacer);

  // The first in line must fit in the rest.
  const Budget held_back{std::min(budget_.rows / 2, whole_prompts_ ? budget_.rows - limits_.context : budget_.rows),
                         budget_.outputs / 2};
  budget_ = {budget_.rows - held_back.rows, budget_.outputs - held_back.outputs};
  const int longest_passing = serve_in_order();
  budget_ = {budget_.rows + held_back.rows, budget_.outputs + held_back.outputs};
  serve_shortest(longest_passing);
  for (const std::shared_ptr<Sequence>& sequence : line_) sequence->in_other_step = false;
  return launch();
}

// None starves: when the micro-batches in flight are full, those that are left fit in this one.
void Scheduler::deal_micro_batch(int micro_batches) {
  const auto decodes = [](const std::shared_ptr<Sequence>& one) {
    return one->running && one->length() > one->prompt_length() && one->length() - one->computed == 1;
  };
  int64_t room = ceil_div(std::ranges::count_if(line_, decodes), micro_batches);
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    sequence->in_other_step = sequence->uncommitted != 0 || (decodes(sequence) && !sequence->sits_out() && --room < 0);
  }
}

void Scheduler::keep_running() {
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    // A row that is still in a pipeline may be taken back.
    if (sequence->running) cache_.trim(sequence->pages, sequence->computed - (pipelined_ ? sequence->uncommitted : 0));
  }
  auto victim = line_.rbegin();
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    if (sequence->sits_out()) continue;
    const PromptImage* image = image_cut_at(*sequence, sequence->computed + 1);
    const int end = image != nullptr ? image->end() : sequence->computed + 1;
    while (sequence->running && cache_.extend(sequence->pages, end, copies_) < end) preempt(**victim++);
    if (!sequence->running) continue;
    sequence->rows = 1;
    budget_ = {budget_.rows - 1, budget_.outputs - 1};
  }
}

void Scheduler::grant_drafts() {
  const int sequences = limits_.tokens - budget_.rows;
  Budget room{spare_rows(sequences), spare_outputs(sequences)};
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    const int behind = rows_left(*sequence);  // drafts that were accepted, and that its recurrent state lacks
    const int wanted = std::min({std::exchange(sequence->drafting.wanted, 0), room.rows - behind, room.outputs});
    if (sequence->rows == 0 || wanted <= 0) continue;
    const int end = cache_.extend_sparing(sequence->pages, sequence->length() + wanted, promised_pages_);
    if (end <= sequence->length()) continue;
    sequence->rows += behind;
    sequence->drafts = end - sequence->length();
    for (Budget* left : {&room, &budget_}) {
      *left = {left->rows - behind - sequence->drafts, left->outputs - sequence->drafts};
    }
  }
}

void Scheduler::pace(const StepPacer& pacer) {
  StepPacer::Load load;
  int slots = limits_.sequences - running_;
  for (size_t place = 0; place < line_.size(); ++place) {
    const Sequence* sequence = line_[place].get();
    if (sequence->in_other_step) {
      ++load.decoding;
    } else if (rows_left(*sequence) <= 0) {
      load.decoding += sequence->rows != 0 ? 1 : 0;
    } else if (sequence->running || has_slot()) {
      const bool prefilling = sequence->running && sequence->computed < sequence->prompt_length();
      const bool could_start = !sequence->running && slots > 0 && may_start(place);
      if (could_start) --slots;
      if (prefilling || could_start) ++load.prompts;
      load.depth = std::max({load.depth, sequence->computed, sequence->cached});
    }
  }
  if (load.decoding == 0) return;
  const int rows = pacer.prompt_rows(load);
  const int used = limits_.tokens - budget_.rows;
  budget_.rows = std::min(budget_.rows, rows < 2 * kTileRows ? rows : rows - (used + rows) % kTileRows);
}

int Scheduler::serve_in_order() {
  for (size_t place = 0; place < line_.size(); ++place) {
    Sequence& sequence = *line_[place];
    if (!sequence.running) {
      adapters_.queue(sequence.request().adapter.get());
      if (!may_start(place)) continue;
      // Whoever gives up a slot leaves a row too.
      if (has_slot() ? !has_rows_for(sequence) : whole_prompts_ || !outranks_one_running(sequence)) break;
      if (!admit(place, !whole_prompts_)) return sequence.length() / kPassingRatio;
    }
    grant(sequence);
  }
  return kAnyLength;
}

void Scheduler::serve_shortest(int longest_passing) {
  std::vector<size_t> places;
  for (size_t place = 0; place < line_.size() && budget_.rows > 0; ++place) {
    const Sequence& sequence = *line_[place];
    const bool may_pass = has_slot() && may_start(place) && sequence.length() <= longest_passing;
    if (sequence.running ? rows_left(sequence) > 0 : may_pass) places.push_back(place);
  }
  std::ranges::stable_sort(
      places, {}, [&](size_t place) { return std::pair(priority_of(*line_[place]), rows_left(*line_[place])); });
  int failures = 0;
  for (const size_t place : places) {
    const bool tries = !line_[place]->running && has_slot() && has_rows_for(*line_[place]) &&
                       has_adapter_room(*line_[place]) && failures < kMaxFailedAdmissions;
    if (tries && !admit(place, false)) ++failures;
    if (line_[place]->running) grant(*line_[place]);
  }
}

// Every chunk is charged for one output, and one that scores a prompt for each further one.
void Scheduler::grant(Sequence& sequence) {
  if (sequence.sits_out() || (sequence.rows == 0 && budget_.spent())) return;
  if (sequence.rows == 0) --budget_.outputs;
  int rows = std::min(rows_left(sequence), budget_.rows);
  if (sequence.scores_prompt()) {
    const int free_rows = std::max(0, sequence.shared->scored + 1 - sequence.computed - sequence.rows);
    rows = std::min(rows, free_rows + budget_.outputs);
    budget_.outputs -= std::max(0, rows - free_rows);
  }
  sequence.rows += rows;
  budget_.rows -= rows;
}

// Later choices wait for the first to compute the prompt.
bool Scheduler::may_start(size_t place) const {
  const Sequence& sequence = *line_[place];
  return admitting_ && !sequence.sits_out() && has_adapter_room(sequence) &&
         (sequence.shared->prefilled || place == 0 || line_[place - 1]->shared != sequence.shared);
}

bool Scheduler::outranks_one_running(const Sequence& sequence) const {
  for (auto other = line_.rbegin(); priority_of(**other) > priority_of(sequence); ++other) {
    if ((*other)->running) return true;
  }
  return false;
}

bool Scheduler::admit(size_t place, bool in_turn) {
  Sequence& sequence = *line_[place];
  const bool forked = sequence.computed != 0;
  if (!forked) sequence.cached = sequence.computed = cache_.reuse_prefix(sequence.pages, reusable_tokens(sequence));
  if (in_turn) make_way(place);
  if (!has_slot() || pages_lacking(sequence) > 0) {
    // The pool is sure to hold any one sequence, but not the copy that a fork needs.
    if (!forked || running_ == 0) release(sequence);
    return false;
  }
  const int on_device = sequence.computed;
  if (!forked) {
    sequence.computed =
        cache_.load_prefix(sequence.pages, reusable_tokens(sequence), on_device, sequence.length(), promised_pages_);
  }
  cache_.extend(sequence.pages, sequence.computed + 1, copies_);
  sequence.running = true;
  sequence.adapter_slot = adapters_.hold(sequence.request().adapter);
  sequence.cached = 0;
  ++running_;
  promised_pages_ += pages_promised(sequence);

  RequestState& shared = *sequence.shared;
  if (!sequence.queue_seconds) sequence.queue_seconds = shared.since_arrival.seconds();
  if (!std::exchange(shared.started, true)) {
    shared.cached_tokens = sequence.computed;
    totals_.prefix_queried_tokens += shared.prompt_length;
    totals_.prefix_hit_tokens += on_device;
    totals_.host_hit_tokens += sequence.computed - on_device;
  }
  return true;
}

void Scheduler::make_way(size_t place) {
  const Sequence& sequence = *line_[place];
  int64_t lacking = pages_lacking(sequence);
  if (lacking > 0) {
    std::vector<const PageTables*> behind;
    for (const std::shared_ptr<Sequence>& other : std::span(line_).subspan(place + 1)) {
      behind.push_back(&other->pages);
      lacking -= pages_promised(*other);
    }
    if (lacking > cache_.pages_held_only_by(behind)) return;
  }
  for (auto victim = line_.rbegin(); pages_lacking(sequence) > 0 || !has_slot(); ++victim) {
    if ((*victim)->running || pages_lacking(sequence) > 0) preempt(**victim);
  }
}

// A prompt is admitted only if all of it will fit, though it takes its pages chunk by chunk.
int64_t Scheduler::pages_lacking(const Sequence& sequence) const {
  return cache_.pages_missing(sequence.pages, sequence.length()) + promised_pages_ - cache_.available();
}

int64_t Scheduler::pages_promised(const Sequence& sequence) const {
  const bool prefills = sequence.running && sequence.length() - sequence.computed > 1;
  return prefills ? cache_.pages_missing(sequence.pages, sequence.length()) : 0;
}

void Scheduler::preempt(Sequence& sequence) {
  promised_pages_ -= pages_promised(sequence);
  budget_ = {budget_.rows + sequence.rows + sequence.drafts,
             budget_.outputs + std::min(sequence.rows, 1) + sequence.drafts};
  sequence.rows = sequence.drafts = 0;
  release(sequence);
  if (!std::exchange(sequence.running, false)) return;
  --running_;
  adapters_.release(sequence.adapter_slot);
  ++totals_.preemptions;
}

void Scheduler::release(Sequence& sequence) {
  cache_.release(sequence.pages);
  sequence.computed = 0;
}

const PromptImage* Scheduler::image_cut_at(const Sequence& sequence, int end) const {
  const PromptImage* image = image_rows_ == 0 ? nullptr : image_at(sequence.request().images, end);
  return image != nullptr && image->position < end ? image : nullptr;
}

void Scheduler::finish_images() {
  int spare = image_rows_;
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    const int end = sequence->computed + sequence->rows;
    const PromptImage* image = sequence->rows == 0 ? nullptr : image_cut_at(*sequence, end);
    if (image == nullptr) continue;
    const int rest = image->end() - end;
    if (rest <= spare && cache_.extend(sequence->pages, image->end(), copies_) == image->end()) {
      sequence->rows += rest;
      spare -= rest;
    } else {
      sequence->rows = std::max(image->position - sequence->computed, 0);
    }
  }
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
  if (image_rows_ != 0) finish_images();
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    if (sequence->rows == 0) continue;
    const int end =
        cache_.plan_snapshot(sequence->pages, sequence->computed + sequence->rows, sequence->prompt_length());
    sequence->rows = end - sequence->computed;
  }

  Batch batch{.step = {.copies = std::exchange(copies_, {})}, .adapter_loads = adapters_.take_loads()};
  Step& step = batch.step;
  if (std::ranges::any_of(line_, [](const auto& sequence) { return sequence->rows != 0; })) cache_.add_moves_to(step);
  for (size_t place = 0; place < line_.size(); ++place) {
    Sequence& sequence = *line_[place];
    if (sequence.rows == 0) continue;
    const int end = sequence.computed + std::exchange(sequence.rows, 0);
    const auto known = std::span(sequence.tokens).first(std::min<size_t>(end, sequence.tokens.size()));
    step.add_sequence(known.subspan(sequence.computed), sequence.computed);
    step.sequences.back().second_segment = sequence.request().second_segment;
    step.sequences.back().adapter = sequence.adapter_slot;
    if (end > std::ssize(known)) step.add_fed_row(sequence.output_row);
    const bool yields_token = end == sequence.length();
    const int drafts = yields_token ? sequence.drafts : 0;
    sequence.drafts = 0;
    step.add_draft_rows(drafts);
    cache_.add_to(sequence.pages, step);

    const int outputs = scored_rows(sequence, end) + (yields_token ? 1 : 0);
    for (int back = outputs + drafts; back > 0; --back) {
      step.output_rows.push_back(static_cast<int32_t>(step.tokens.size()) - back);
    }
    batch.chunks.push_back({line_[place], end, outputs, yields_token, drafts});

    totals_.prefill_tokens += std::max(0, std::min(end, sequence.prompt_length()) - sequence.computed);
    sequence.computed = end;
    sequence.shared->scored = std::max(sequence.shared->scored, end);
    cache_.publish(sequence.pages, cache_.tokens_behind(sequence.tokens, end));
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
  Sequence& first = *line_[place];
  for (size_t next = place + 1; next < line_.size() && line_[next]->shared == first.shared; ++next) {
    line_[next]->computed = first.prompt_length() - 1;
    cache_.fork(first.pages, line_[next]->computed, line_[next]->pages);
  }
}

void Scheduler::take_back(Sequence& sequence) {
  if (sequence.running) --sequence.computed;  // in a pipeline, it may have been preempted since
  --sequence.uncommitted;
}

// A recurrent state cannot forget, so it takes in no draft. Those that are accepted are computed again in the next
// step.
void Scheduler::keep_draft(Sequence& sequence) const {
  ++sequence.uncommitted;
  if (!recurrent_) ++sequence.computed;
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.running = running_;
  stats.waiting = static_cast<int>(line_.size()) - running_;
  stats.cache_usage = cache_.usage();
  for (const std::shared_ptr<Sequence>& sequence : line_) {
    if (const auto& adapter = sequence->request().adapter) {
      std::vector<std::string>& names = sequence->running ? stats.running_adapters : stats.waiting_adapters;
      if (std::ranges::count(names, adapter->name()) == 0) names.push_back(adapter->name());
    }
    if (!sequence->running || sequence->computed >= sequence->prompt_length()) continue;
    stats.prefill_length += sequence->prompt_length();
    stats.prefill_left += sequence->prompt_length() - sequence->computed;
  }
  return stats;
}

}  // namespace nibble
