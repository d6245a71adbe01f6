#pragma once

#include <atomic>
#include <vector>

#include "engine/ranks/placement.h"

namespace nibble {

// A rank's ties to the other stages of a pipeline.
//
// Rank 0 sends each step to every rank of the earlier stages. Each of those takes its activations from the rank in the
// same place of the stage before, and gives them to that of the stage after. They go through host memory, so stages
// may be on any devices.
class StageLink {
 public:
  StageLink(Communicator& world, const RankGrid& grid, const StageProgram& program);

  // These are rank 0's. A drafter's steps run only in the last stage, but the pages that they move are in all.
  void start(const Step& step);
  void note_unstarted(const Step& step);
  void send_to_earlier_stages(const Bytes& message);
  void dismiss();
  int awaited_stage() const { return awaited_; }

  // Before and after each step of the model's own pass.
  void take(Executable& executable);
  void give(Executable& executable);

 private:
  Bytes await(int stage);

  Communicator& world_;
  RankGrid grid_;
  int stage_ = grid_.stage_of(world_.rank());
  int index_ = world_.rank() % grid_.stage_ranks;
  std::vector<Handoff> taken_;
  std::vector<Handoff> given_;
  Step unstarted_;
  std::atomic<int> awaited_ = kAbsent;
};

}  // namespace nibble
