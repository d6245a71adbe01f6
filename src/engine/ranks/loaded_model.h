#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "engine/ranks/rank.h"
#include "parallel/exit_deadline.h"
#include "parallel/mpi_launch.h"

namespace nibble {

// A plan carried out: rank 0, with the other ranks as threads of this process or as processes of mpirun.
class LoadedModel final : public ModelRunner {
 public:
  // The plan has no problems, and outlives the model.
  LoadedModel(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options);
  ~LoadedModel() override;
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;

  Rank& leader() { return *leader_; }

  bool asynchronous() const override { return leader_->asynchronous(); }
  void forward(const Step& step) override;
  void sample(const Sampling& sampling) override;
  StepOutput output() override;
  std::span<const int32_t> drafts() override { return leader_->drafts(); }
  void start(const Step& step) override;
  int awaited_stage() const override { return leader_->awaited_stage(); }
  void load_adapter(int slot, const Adapter& adapter);

 private:
  void start_followers(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options);
  // Called in a catch block. Tells the other ranks, and rethrows with the name of the rank that failed.
  [[noreturn]] void give_up();
  template <class Call>
  auto or_give_up(const Call& call);

  RankGrid grid_;
  bool among_replicas_;
  ExitDeadline deadline_;                             // before the ranks, so that it outlasts them
  std::vector<std::unique_ptr<Communicator>> comms_;  // rank 0's first
  std::vector<std::jthread> followers_;
  std::unique_ptr<Rank> leader_;
  bool failed_ = false;
};

// The whole life of a process that mpirun started as any rank but 0.
void follow_mpi_leader(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options,
                       const MpiLaunch& launch);

}  // namespace nibble
