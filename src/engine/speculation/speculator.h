#pragma once

#include "backend/model_runner.h"
#include "engine/scheduler.h"

namespace nibble {

// Speculative decoding: decides how many drafts each step has, makes them, and learns from how they fare.
//
// A draft is accepted if it is the token that was sampled in its place. So drafts change only the number of steps.
class Speculator {
 public:
  Speculator(Speculation speculation, ModelRunner& model, const Scheduler& scheduler, int vocab);

  const DraftStats& stats() const { return stats_; }

  // The most for a sequence in the next step. Unless that is 0, any step in flight must be committed before ask().
  int choose();
  // Of the scheduler.
  void ask(int drafts);
  // Before the batch's step is sent.
  void draft(Batch& batch);
  // Once its tokens have been sampled. If it has drafts, only once they are committed too.
  void follow(Batch& batch);

  // For the token of the chunk's next row. Only synthetic acceptance changes that.
  bool accepts(const Batch& batch, const Chunk& chunk, int32_t& token) const;
  // After each token that a sequence gains.
  void advance(Sequence& sequence, bool finished);
  // After a batch has been committed.
  void learn(const Batch& batch, double seconds);

 private:
  bool decodes(const Sequence& sequence) const;
  int drafts_for(const Sequence& sequence) const;
  void observe(Sequence& sequence, bool accepted);
  void warn_if_useless();

  Speculation speculation_;
  ModelRunner& model_;
  const Scheduler& scheduler_;
  int vocab_;
  DraftPolicy policy_;
  std::vector<DraftOffer> offers_;
  Acceptance acceptance_;  // of all sequences, from which each new one starts
  ReplyCorpus corpus_;
  std::optional<PrefixHasher> salt_hasher_;  // if there is a corpus
  DraftStats stats_;
  bool warned_ = false;
};

}  // namespace nibble
