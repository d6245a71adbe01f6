#pragma once

#include <vector>

#include "backend/backend.h"
#include "base/os/thread_pool.h"
#include "parallel/communicator.h"
#include "plan/load_plan.h"

namespace nibble {

// Puts one rank's part of each LoRA adapter on its device. Rank 0 sends the others the adapter's files, which their
// machines need not have.
class RankAdapters {
 public:
  RankAdapters(const LoadPlan& plan, const Program& program, const DeviceCosts& costs, ThreadPool& pool);

  const AdapterLayout& layout() const { return layout_; }
  void load(int slot, const Adapter& adapter, Executable& executable) const;

  static void send(int slot, const Adapter& adapter, Communicator& comm);
  // Loads what that sends.
  void receive(Communicator& comm, Executable& executable) const;

 private:
  const LoadPlan& plan_;
  std::vector<ProgramMatrix> matrices_;
  AdapterLayout layout_;
  ThreadPool& pool_;
};

}  // namespace nibble
