#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "backend/sampling.h"
#include "engine/request.h"

namespace nibble {

// One sequence's logit biases and penalties, kept up as it grows. They go to the device with every step, which
// therefore keeps nothing that a preemption or a fork would have to mend.
class Penalties {
 public:
  // `tokens` is the prompt and then the output so far, and has only grown since the last call.
  std::span<const LogitEdit> update(const SamplingParams& params, std::span<const int32_t> tokens, int prompt_length);

 private:
  struct Entry {
    size_t edit = 0;
    int count = 0;  // in the output
  };

  Entry& entry_for(int32_t token);

  std::vector<LogitEdit> edits_;
  std::unordered_map<int32_t, Entry> entries_;
  int counted_ = 0;
};

}  // namespace nibble
