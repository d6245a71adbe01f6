#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/step.h"
#include "parallel/communicator.h"

namespace nibble {

// A step, as rank 0 sends it to the others.
std::vector<int32_t> encode_step(const Step& step, bool with_logits);

class ReceivedStep {
 public:
  explicit ReceivedStep(const Bytes& message);
  ReceivedStep(const ReceivedStep&) = delete;
  ReceivedStep& operator=(const ReceivedStep&) = delete;
  ~ReceivedStep() = default;

  const Step& step() const { return step_; }
  bool with_logits() const { return with_logits_; }

 private:
  std::vector<int32_t> words_;  // the page tables point into it
  Step step_;
  bool with_logits_ = false;
};

}  // namespace nibble
