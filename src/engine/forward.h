#pragma once

#include <span>

#include "backend/backend.h"

namespace nibble {

// Valid until the next step starts.
struct StepOutput {
  std::span<const BestToken> best;  // one for each output row
  std::span<const float> logits;    // [output rows, vocab], if they were asked for
};

// A whole model, on however many ranks. Failures are Errors, and are final.
class Forward {
 public:
  virtual ~Forward() = default;

  // Whether start() returns while the device is still at work.
  virtual bool overlaps() const = 0;
  // Whether a step may have draws.
  virtual bool draws_tokens() const = 0;
  // It does not look at `step` again once it has returned.
  virtual void start(const Step& step, bool with_logits) = 0;
  virtual StepOutput finish() = 0;
};

}  // namespace nibble
