#pragma once

#include <memory>

#include "backend/cpu/context.h"
#include "parallel/communicator.h"

namespace nibble::cpu {

// `storage` has all but the buffers.
std::unique_ptr<Executable> make_executable(const Context& device, Communicator* comm, Storage storage,
                                            const StepLimits& limits);

}  // namespace nibble::cpu
