#pragma once

#include <memory>
#include <vector>

#include "engine/sequence.h"
#include "plan/memory_plan.h"

namespace nibble {

// One sequence's part of a step. Its last `outputs` positions get logits.
struct Chunk {
  std::shared_ptr<Sequence> sequence;
  int end_position = 0;
  int outputs = 0;
  bool yields_token = false;  // from the last of them; the others score the prompt
};

struct Batch {
  std::vector<Chunk> chunks;
  Step step;

  bool empty() const { return chunks.empty(); }
};

// Continuous batching with chunked prefill. Sequences stand in line by priority, and then by arrival.
//
// Each running sequence gets a row. Half of the remaining rows go to prompts in their order, so that none starves, and
// the rest to those with the least left to compute, so that a short one need not wait for a long one. When pages run
// out, the last in line gives up its own and is computed again later.
class Scheduler {
 public:
  Scheduler(const MemoryPlan& memory, bool prefix_caching);

  // The choices of a request come one after another.
  void add(std::shared_ptr<Sequence> sequence);
  // Frees its pages and marks it done.
  void retire(Sequence& sequence);
  const std::vector<std::shared_ptr<Sequence>>& sequences() const { return line_; }

  // Counts the step as computed. One earlier step may still be uncommitted: its sequences are taken to go on.
  Batch schedule();

  EngineStats stats() const;

 private:
  struct Budget {
    int rows = 0;
    int outputs = 0;
  };

  void keep_running(Budget& budget);
  // Gives the longest prompt that may pass those in line.
  int serve_in_order(Budget& budget);
  void serve_shortest(Budget& budget, int longest_passing);
  static void grant(Sequence& sequence, Budget& budget);

  bool may_start(size_t place) const;
  // Nothing if it now runs. Otherwise the pages that it lacks: 0 or less if only --max-num-seqs is in the way.
  std::optional<int64_t> try_admit(Sequence& sequence);
  bool make_way(size_t place, int64_t lacking);
  int64_t pages_promised(const Sequence& sequence) const;
  int64_t pages_behind(size_t place, bool only_lower_priority) const;
  void preempt(Sequence& sequence);

  Batch launch();
  void fork_choices(size_t place);

  StepLimits limits_;
  PagedCache cache_;
  std::vector<std::shared_ptr<Sequence>> line_;
  int running_ = 0;
  // For the step that is being planned.
  bool admitting_ = true;
  std::vector<PageCopy> copies_;
  EngineStats totals_;
};

}  // namespace nibble
