#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "base/stopwatch.h"
#include "engine/adapter_slots.h"
#include "engine/sequence.h"
#include "engine/step_pacer.h"
#include "plan/memory_plan.h"

namespace nibble {

// One sequence's part of a step. Its last `outputs` positions get logits, and so do any drafts, whose rows follow.
struct Chunk {
  std::shared_ptr<Sequence> sequence;
  int end_position = 0;
  int outputs = 0;
  bool yields_token = false;  // from the last of them; the others score the prompt
  int drafts = 0;

  // The engine's. They count the row that yields the token, and then those of the drafts.
  bool open = yields_token;  // the next row is wanted
  int sampled = 0;
  int taken = 0;
  int accepted = 0;
  int first_draft = 0;  // in Batch::drafts
};

struct Batch {
  std::vector<Chunk> chunks;
  Step step;                    // with a sequence for each chunk. The Speculator fills in the rows of drafts
  std::vector<int32_t> drafts;  // their tokens, or else their numbers on the device
  bool followed = false;        // by a drafter's pass
  Stopwatch age;
  std::vector<AdapterLoad> adapter_loads;  // before the step, and even if it is empty

  bool empty() const { return chunks.empty(); }
  bool has_drafts() const { return !drafts.empty(); }
};

// Continuous batching with chunked prefill. Sequences stand in line by priority, and then by arrival.
//
// Each running sequence gets a row. Half of the remaining rows go to prompts in their order, so that none starves, and
// the rest to those with the least left to compute, so that a short one need not wait for a long one. Much shorter
// ones may also pass a prompt that waits for pages. When pages run out, the last in line gives up its own, and is
// computed again later.
//
// Drafts come before prompts, but take at most half of the spare rows, and no page that anyone needs.
//
// Where prompts must stay whole, each gets all its rows or none. Where an image must, a chunk that would end in it
// takes the rest of it from rows that are kept for that, or else stops before it.
//
// A sequence whose adapter has no slot waits for one, and others pass it.
class Scheduler {
 public:
  Scheduler(const MemoryPlan& memory, bool prefix_caching);

  // The choices of a request come one after another.
  void add(std::shared_ptr<Sequence> sequence);
  // Frees its pages and marks it done.
  void retire(Sequence& sequence);
  const std::vector<std::shared_ptr<Sequence>>& sequences() const { return line_; }

  // Counts the step as computed. One earlier step may still be uncommitted: its sequences are taken to go on.
  // While any sequence decodes, a pacer limits the rows of prompts.
  //
  // In a pipeline any number may be, and a sequence sits steps out until it has its token. Those that decode are dealt
  // into so many `micro_batches`, to keep every stage busy.
  Batch schedule(const StepPacer* pacer = nullptr, int micro_batches = 1);

  // Before the sequence is scheduled again: the chunk's last position will be computed again.
  static void take_back(Sequence& sequence);
  // Likewise: the row of its next draft counts, as that was accepted.
  void keep_draft(Sequence& sequence) const;
  // The most in a step, beside so many sequences that decode, and the rows that they have left to compute.
  int room_for_drafts(int sequences, int rows) const {
    return std::min(spare_rows(sequences) - (rows - sequences), spare_outputs(sequences));
  }

  EngineStats stats() const;

 private:
  struct Budget {
    int rows = 0;
    int outputs = 0;

    bool spent() const { return rows == 0 || outputs == 0; }
  };

  std::span<const int32_t> reusable_tokens(const Sequence& sequence) const;
  void deal_micro_batch(int micro_batches);
  void keep_running();
  int spare_rows(int sequences) const { return (limits_.tokens - sequences) / 2; }
  int spare_outputs(int sequences) const {
    return std::max(limits_.output_rows - limits_.sequences, (limits_.output_rows - sequences) / 2);
  }
  void grant_drafts();
  void pace(const StepPacer& pacer);
  // Gives the length of the longest sequence that may pass those in line.
  int serve_in_order();
  void serve_shortest(int longest_passing);
  void grant(Sequence& sequence);

  bool may_start(size_t place) const;
  bool has_rows_for(const Sequence& sequence) const {
    return !budget_.spent() && (!whole_prompts_ || sequence.length() <= budget_.rows);
  }
  bool has_slot() const { return running_ < limits_.sequences; }
  bool has_adapter_room(const Sequence& sequence) const {
    return adapters_.has_room_for(sequence.request().adapter.get());
  }
  bool outranks_one_running(const Sequence& sequence) const;
  // With `in_turn`, those behind it in line give up their pages, if that is enough.
  bool admit(size_t place, bool in_turn);
  void make_way(size_t place);
  int64_t pages_lacking(const Sequence& sequence) const;
  int64_t pages_promised(const Sequence& sequence) const;
  void preempt(Sequence& sequence);
  void release(Sequence& sequence);

  // The image that a chunk must not end in, if this end is in one.
  const PromptImage* image_cut_at(const Sequence& sequence, int end) const;
  void finish_images();
  Batch launch();
  void fork_choices(size_t place);

  StepLimits limits_;
  bool whole_prompts_;
  bool recurrent_;
  bool pipelined_;
  int image_rows_;  // beyond limits_.tokens
  PagedCache cache_;
  AdapterSlots adapters_;
  std::vector<std::shared_ptr<Sequence>> line_;
  int running_ = 0;
  // For the step that is being planned.
  Budget budget_;
  int64_t promised_pages_ = 0;
  bool admitting_ = true;
  std::vector<PageCopy> copies_;
  EngineStats totals_;
};

}  // namespace nibble
