#pragma once

#include <memory>
#include <optional>

#include "engine/images/tower.h"
#include "engine/ranks/placement.h"
#include "engine/ranks/weights.h"

namespace nibble {

struct RankInfo {
  Communicator* comm = nullptr;  // null when there is one rank
  int local_rank = 0;
  int local_ranks = 1;
  int threads = 1;
};

// One rank's device and its share of the model. Rank 0 leads each step, and the others follow it.
class Rank final : public ModelRunner {
 public:
  // Every rank must be constructed. Rank 0 is the first to throw a problem with memory.
  Rank(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options, const RankInfo& info);

  const MemoryPlan& memory() const { return memory_; }
  Backend& backend() { return *backend_; }
  const Executable& executable() const { return *executable_; }
  // On rank 0, if its memory has one.
  Tower& tower() { return *tower_; }
  // For the rows of the last step, if the plan keeps them.
  std::vector<float> read_layer_outputs();

  bool asynchronous() const override { return executable_->asynchronous(); }
  void forward(const Step& step) override;
  void sample(const Sampling& sampling) override;
  StepOutput output() override { return executable_->output(); }
  std::span<const int32_t> drafts() override { return executable_->drafts(); }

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
  Terms agree(const Placement& placement, const MemoryOptions& options, const RankInfo& info);
  void load(Precision precision);

  const LoadPlan& plan_;
  Communicator* comm_;
  ThreadPool pool_;
  std::unique_ptr<Backend> backend_;
  MemoryPlan memory_;
  BufferRef layer_outputs_ = kAbsent;
  std::optional<Weights> weights_;
  std::unique_ptr<Executable> executable_;
  std::optional<Tower> tower_;
};

}  // namespace nibble
