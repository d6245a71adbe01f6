#pragma once

#include <memory>

#include "backend/cuda/gpu.h"
#include "parallel/communicator.h"

namespace nibble::cuda {

// Sums floats in the GPUs' memory over a communicator's ranks.
class AllReduce {
 public:
  explicit AllReduce(Communicator& comm) : comm_(comm) {}
  virtual ~AllReduce() = default;

  Communicator& comm() const { return comm_; }
  virtual bool can_be_recorded() const = 0;
  virtual void sum(void* values, int64_t count) = 0;
  // Throws an Error if a sum that was started can no longer end.
  virtual void check_health() const {}

  // Allocating can wait for the kernels of other GPUs, and NCCL's wait for this rank. So ranks allocate at the same
  // points, and call this before the next sum.
  void finish_allocating() const { comm_.all_gather({}); }

 private:
  Communicator& comm_;
};

// Every rank calls this together. It gives NCCL if each has a GPU to itself, even if there is one rank. NCCL refuses
// ranks that share a GPU, so those go through the host, unless a test sets NIBBLE_ALWAYS_NCCL.
std::unique_ptr<AllReduce> connect_ranks(Gpu& gpu, Communicator& comm);

// Waits for the kernels before an event. Any other ranks are watched meanwhile, as one that fails would stop them.
void await(const Event& event, AllReduce* all_reduce);

}  // namespace nibble::cuda
