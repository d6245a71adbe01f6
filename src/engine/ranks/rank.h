#pragma once

#include <memory>
#include <optional>

#include "engine/images/tower.h"
#include "engine/ranks/placement.h"
#include "engine/ranks/rank_adapters.h"
#include "engine/ranks/stage_link.h"
#include "engine/ranks/weights.h"

namespace nibble {

struct RankInfo {
  Communicator* comm = nullptr;  // of all the stages; null when there is one rank
  int local_rank = 0;            // among those of its machine that have its kind of device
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

  // The first stage needs each token from the host.
  bool asynchronous() const override { return !link_ && executable_->asynchronous(); }
  void forward(const Step& step) override;
  void sample(const Sampling& sampling) override;
  StepOutput output() override { return executable_->output(); }
  std::span<const int32_t> drafts() override { return executable_->drafts(); }
  void start(const Step& step) override;
  int awaited_stage() const override { return link_ ? link_->awaited_stage() : kAbsent; }
  // Onto the ranks of every stage. No step may be between start() and forward().
  void load_adapter(int slot, const Adapter& adapter);

  // On the other ranks: runs steps until rank 0 calls dismiss().
  void follow();
  void dismiss();

 private:
  struct Terms {
    StageBudget stage;
    MemoryOptions options;
    uint64_t fingerprint = 0;
    Precision precision = Precision::fast;
  };

  bool leads() const { return world_ == nullptr || world_->rank() == 0; }
  int index() const { return comm_ == nullptr ? 0 : comm_->rank(); }
  std::vector<StageBudget> agree(MemoryOptions& options, const RankInfo& info);
  void load(float synthetic_repeats);
  void run(const Step& step);

  const LoadPlan& plan_;
  RankGrid grid_;
  Communicator* world_;
  int stage_ = world_ == nullptr ? 0 : grid_.stage_of(world_->rank());
  Placement placement_;
  std::unique_ptr<Communicator> stage_comm_;
  Communicator* comm_;  // of the ranks that share its layers; null when there is one
  ThreadPool pool_;
  std::unique_ptr<Backend> backend_;
  MemoryPlan memory_;
  BufferRef layer_outputs_ = kAbsent;
  std::optional<Weights> weights_;
  std::optional<RankAdapters> adapters_;
  std::unique_ptr<Executable> executable_;
  std::optional<StageLink> link_;
  std::optional<Tower> tower_;
};

}  // namespace nibble
