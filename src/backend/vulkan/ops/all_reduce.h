#pragma once

#include "backend/vulkan/device/commands.h"
#include "parallel/communicator.h"

namespace nibble::vulkan {

// Sums floats in the GPUs' memory over the ranks, through the host.
class AllReduce {
 public:
  // `comm` is null when there is one rank.
  AllReduce(Gpu& gpu, Communicator* comm);

  int rank() const { return comm_ == nullptr ? 0 : comm_->rank(); }
  int ranks() const { return comm_ == nullptr ? 1 : comm_->size(); }
  void sum(Commands& commands, const Place& values, int64_t count) const;

 private:
  Communicator* comm_;
  Place staging_;
};

}  // namespace nibble::vulkan
