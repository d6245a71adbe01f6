#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/decoder.h"
#include "engine/forward.h"
#include "engine/ranks/placement.h"

namespace nibble {

struct RankInfo {
  Communicator* comm = nullptr;  // null when there is one rank
  int local_rank = 0;
  int local_ranks = 1;
  int threads = 1;
};

// One rank's device and its share of the model. Rank 0 leads each step, and the others follow it.
class Rank final : public Forward {
 public:
  // Every rank of the group must be constructed. Rank 0 is the first to throw a problem with memory.
  Rank(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options, const RankInfo& seat);

  const MemoryPlan& memory() const { return memory_; }
  Backend& backend() { return *backend_; }
  ThreadPool& pool() { return pool_; }

  bool overlaps() const override { return memory_.budget.gpu; }
  // One of several ranks sees only a part of the vocabulary.
  bool draws_tokens() const override { return comm_ == nullptr && backend_->draws_tokens(); }
  void start(const Step& step, bool with_logits) override;
  StepOutput finish() override;

  // On the other ranks: runs steps until rank 0 calls dismiss().
  void follow();
  void dismiss();

 private:
  struct Terms {
    MemoryBudget budget;
    MemoryOptions options;
    uint64_t fingerprint = 0;
    Precision precision = Precision::fast;
  };

  int index() const { return comm_ == nullptr ? 0 : comm_->rank(); }
  Terms agree(const Placement& placement, const MemoryOptions& options, const RankInfo& seat);
  void join_best(const std::vector<Bytes>& parts);
  void join_logits(const std::vector<Bytes>& parts);

  const LoadPlan& plan_;
  Communicator* comm_;
  ThreadPool pool_;
  std::unique_ptr<Backend> backend_;
  MemoryPlan memory_;
  std::optional<Decoder> decoder_;
  bool with_logits_ = false;
  std::vector<BestToken> best_;
  std::vector<float> logits_;
};

}  // namespace nibble
