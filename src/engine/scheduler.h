#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "engine/sequence.h"

namespace nibble {

// One sequence's part of a step. Its last `outputs` positions get logits.
struct Turn {
  std::shared_ptr<Sequence> sequence;
  int first_position = 0;
  int rows = 0;
  int outputs = 0;
  bool yields_token = false;

  int end_position() const { return first_position + rows; }
};

using Batch = std::vector<Turn>;

// Continuous batching, first come first served. Prompts are cut into chunks that share steps with decoding, and
// when pages run out, the youngest sequence gives up its own and is computed again later.
class Scheduler {
 public:
  Scheduler(const MemoryPlan& memory, bool share_prefixes);

  void add(std::shared_ptr<Sequence> sequence);
  // Frees its pages and marks it done.
  void retire(Sequence& sequence);
  std::shared_ptr<Sequence> find(RequestId id) const;
  std::vector<std::shared_ptr<Sequence>> all() const;
  bool idle() const { return running_.empty() && waiting_.empty(); }

  // May be called while a step is in flight: it assumes that each sequence will go on.
  Batch plan();
  // Once the step before is over: drops the sequences that ended meanwhile, and counts the rest as computed. The
  // step's page tables are valid until the next call.
  Step launch(Batch& batch);

  EngineStats stats() const;

 private:
  struct Room {
    int tokens = 0;
    int outputs = 0;
  };

  static Turn turn_for(const std::shared_ptr<Sequence>& sequence, const Room& room);
  bool claim_pages(const Turn& turn);
  void preempt_youngest();
  bool admit_next(const Room& room, Batch& batch);

  StepLimits limits_;
  PagedCache cache_;
  std::vector<std::shared_ptr<Sequence>> running_;  // oldest first
  std::deque<std::shared_ptr<Sequence>> waiting_;
  EngineStats totals_;
};

}  // namespace nibble
