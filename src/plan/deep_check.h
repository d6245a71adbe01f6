#pragma once

#include "base/thread_pool.h"
#include "plan/binding.h"

namespace nibble {

// Reads every value, as a load would, and also looks for weights that are not finite.
void check_values(const DecoderSpec& spec, const Binding& binding, ThreadPool& pool, Findings& findings);

// The one scale that serves all of a tensor's heads; 1 if there is no tensor.
float read_kv_scale(const Tensor* scales);

}  // namespace nibble
