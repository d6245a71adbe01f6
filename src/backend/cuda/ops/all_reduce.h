#pragma once

#include <memory>

#include "backend/cuda/gpu.h"
#include "backend/cuda/kernels/views.h"
#include "parallel/communicator.h"

namespace nibble::cuda {

// Sums float32 rows over a communicator's ranks.
class AllReduce {
 public:
  explicit AllReduce(const Communicator& comm) : rank(comm.rank()), ranks(comm.size()) {}
  virtual ~AllReduce() = default;

  virtual bool can_be_recorded() const = 0;
  virtual void sum(const Rows& values, int rows, int width) = 0;

  const int rank;
  const int ranks;
};

// Every rank calls this together. It gives NCCL if each has a GPU to itself, even if there is one rank. NCCL refuses
// ranks that share a GPU, so those go through the host, unless a test sets NIBBLE_ALWAYS_NCCL.
std::unique_ptr<AllReduce> connect_ranks(Gpu& gpu, Communicator& comm);

}  // namespace nibble::cuda
