#pragma once

#include <memory>
#include <span>

#include "backend/cuda/costs.h"
#include "backend/cuda/host_pages.h"
#include "backend/cuda/ops/all_reduce.h"

namespace nibble::cuda {

// What a backend shares with its executables.
struct Device {
  Gpu& gpu;
  const Costs& costs;
  Precision precision = Precision::fast;
  bool graphs = true;
  AllReduce* all_reduce = nullptr;  // null when there is one rank
  PoolShape pool_shape;
  std::byte* pool = nullptr;
  HostPages* host_pages = nullptr;  // or none
  int threads = 1;                  // of the host
};

std::unique_ptr<Executable> make_executable(const Device& device, Program program,
                                            std::span<const Matrix* const> matrices, const StepLimits& limits);

}  // namespace nibble::cuda
