#pragma once

#include <memory>
#include <vector>

#include "parallel/communicator.h"

namespace nibble {

// Ranks that are threads of this process: a view for each.
std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int size);

}  // namespace nibble
