#include "engine/scheduler.h"

#include <algorithm>

namespace nibble {

Scheduler::Scheduler(const MemoryPlan& memory, bool share_prefixes)
    : limits_(memory.limits), cache_(memory.groups, share_prefixes) {}

void Scheduler::add(std::shared_ptr<Sequence> sequence) {
  sequence->claim = cache_.new_claim(sequence->request.cache_salt);
  waiting_.push_back(std::move(sequence));
}

void Scheduler::retire(Sequence& sequence) {
  sequence.done = true;
  cache_.release(sequence.claim);
  const auto is_it = [address = &sequence](const std::shared_ptr<Sequence>& other) { return other.get() == address; };
  if (std::erase_if(running_, is_it) == 0) std::erase_if(waiting_, is_it);
}

std::shared_ptr<Sequence> Scheduler::find(RequestId id) const {
  if (const auto found = std::ranges::find(running_, id, &Sequence::id); found != running_.end()) return *found;
  const auto found = std::ranges::find(waiting_, id, &Sequence::id);
  return found == waiting_.end() ? nullptr : *found;
}

std::vector<std::shared_ptr<Sequence>> Scheduler::all() const {
  std::vector<std::shared_ptr<Sequence>> sequences = running_;
  sequences.insert(sequences.end(), waiting_.begin(), waiting_.end());
  return sequences;
}

Turn Scheduler::turn_for(const std::shared_ptr<Sequence>& sequence, const Room& room) {
  Turn turn{sequence, sequence->computed, std::min(sequence->length() - sequence->computed, room.tokens)};
  if (sequence->scores_prompt()) {
    turn.rows = std::min(turn.rows, sequence->scored + room.outputs - turn.first_position);
    turn.outputs = std::max(0, turn.end_position() - sequence->scored);
  }
  turn.yields_token = turn.end_position() == sequence->length();
  if (turn.yields_token) turn.outputs = std::max(turn.outputs, 1);
  return turn;
}

bool Scheduler::claim_pages(const Turn& turn) {
  return cache_.extend(turn.sequence->claim, turn.first_position, turn.end_position());
}

void Scheduler::preempt_youngest() {
  std::shared_ptr<Sequence> sequence = std::move(running_.back());
  running_.pop_back();
  cache_.release(sequence->claim);
  sequence->computed = 0;
  waiting_.push_front(std::move(sequence));
  ++totals_.preemptions;
}

Batch Scheduler::plan() {
  Batch batch;
  Room room{limits_.tokens, limits_.output_rows};
  const auto take = [&](const Turn& turn) {
    room.tokens -= turn.rows;
    room.outputs -= turn.outputs;
  };
  const int64_t earlier_preemptions = totals_.preemptions;
  for (size_t i = 0; i < running_.size(); ++i) {
    if (running_[i]->awaits_last_token()) continue;
    // A long prompt leaves a row for each sequence behind it.
    const auto behind = static_cast<int>(running_.size() - 1 - i);
    Turn turn = turn_for(running_[i], {room.tokens - behind, room.outputs - behind});
    while (i < running_.size() && !claim_pages(turn)) preempt_youngest();
    if (i < running_.size()) take(batch.emplace_back(std::move(turn)));
  }
  // After a preemption, the next in line is the one just turned out.
  if (totals_.preemptions != earlier_preemptions && !batch.empty()) return batch;
  while (room.tokens > 0 && room.outputs > 0 && std::ssize(running_) < limits_.sequences && admit_next(room, batch)) {
    take(batch.back());
  }
  return batch;
}

bool Scheduler::admit_next(const Room& room, Batch& batch) {
  if (waiting_.empty() || waiting_.front()->awaits_last_token()) return false;
  Sequence& sequence = *waiting_.front();
  // Positions whose logits are still needed must be computed.
  const int reusable = sequence.scores_prompt() ? sequence.scored : sequence.length() - 1;
  sequence.computed = cache_.reuse_prefix(sequence.claim, std::span(sequence.tokens).first(reusable));
  Turn turn = turn_for(waiting_.front(), room);
  if (!cache_.has_room(sequence.claim, sequence.length(), limits_.tokens) || !claim_pages(turn)) {
    cache_.release(sequence.claim);
    sequence.computed = 0;
    return false;
  }
  if (!sequence.started) {
    sequence.started = true;
    sequence.opening.cached_tokens = sequence.computed;
    sequence.opening.queue_seconds = sequence.since_arrival.seconds();
    totals_.prefix_queried_tokens += sequence.prompt_length;
    totals_.prefix_hit_tokens += sequence.computed;
  }
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  batch.push_back(std::move(turn));
  return true;
}

Step Scheduler::launch(Batch& batch) {
  std::erase_if(batch, [](const Turn& turn) { return turn.sequence->done; });
  Step step;
  for (const Turn& turn : batch) {
    Sequence& sequence = *turn.sequence;
    const auto first_row = static_cast<int>(step.tokens.size());
    const std::span<const int32_t> computed = std::span(sequence.tokens).first(turn.end_position());
    step.tokens.insert(step.tokens.end(), computed.begin() + turn.first_position, computed.end());
    step.sequences.push_back({first_row, turn.rows, turn.first_position, sequence.claim.tables()});
    for (int row = turn.rows - turn.outputs; row < turn.rows; ++row) step.output_rows.push_back(first_row + row);

    sequence.computed = turn.end_position();
    sequence.scored = std::max(sequence.scored, sequence.computed);
    sequence.awaits_token = turn.yields_token;
    cache_.publish(sequence.claim, computed);
  }
  totals_.count_step(step.tokens.size());
  return step;
}

EngineStats Scheduler::stats() const {
  EngineStats stats = totals_;
  stats.running = static_cast<int>(running_.size());
  stats.waiting = static_cast<int>(waiting_.size());
  stats.cache_usage = cache_.usage();
  return stats;
}

}  // namespace nibble
