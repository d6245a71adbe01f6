#pragma once

#include <memory>
#include <vector>

#include "base/error.h"
#include "parallel/communicator.h"

namespace nibble {

// Thrown on the other ranks once one has abandoned its group. It names that rank and the cause.
class RankFailure : public Error {
 public:
  using Error::Error;
};

// Ranks that are threads of this process: a view for each.
std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int size);

}  // namespace nibble
