#pragma once

#include "base/os/thread_pool.h"
#include "plan/binding.h"

namespace nibble {

// Reads every value, as a load would, and also looks for weights that are not finite.
void check_values(const ModelSpec& spec, const Binding& binding, ThreadPool& pool, Findings& findings);

}  // namespace nibble
