#pragma once

#include <memory>
#include <span>

#include "backend/vulkan/device/gpu.h"
#include "backend/vulkan/storage.h"
#include "parallel/communicator.h"

namespace nibble::vulkan {

// What a backend shares with its executables.
struct Device {
  Gpu& gpu;
  const Costs& costs;
  const Pool& pool;
  Precision precision = Precision::fast;
  bool replays = true;
  Communicator* comm = nullptr;  // null when there is one rank

  // Whether prompts attend on cooperative matrices.
  bool tiles_prompts() const { return precision == Precision::fast && gpu.traits().matrices; }
};

std::unique_ptr<Executable> make_executable(const Device& device, Program program,
                                            std::span<const Matrix* const> matrices, const StepLimits& limits);

}  // namespace nibble::vulkan
