#pragma once

#include "backend/sampling.h"
#include "backend/step.h"

namespace nibble {

// Runs steps. One of the model's own pass is a forward(), and then any number of sample() on the same logits. Neither
// looks at its argument once it has returned. Failures are Errors, and are final.
class ModelRunner {
 public:
  virtual ~ModelRunner() = default;

  // Whether those two return while the device is still at work. Then the next forward() may come before output().
  virtual bool asynchronous() const = 0;
  virtual void forward(const Step& step) = 0;
  virtual void sample(const Sampling& sampling) = 0;
  // Waits for the last sample(), and is valid until the next. Only rank 0 gets anything.
  virtual StepOutput output() = 0;
  // By their numbers, on rank 0. An asynchronous device has them only after the next output().
  virtual std::span<const int32_t> drafts() = 0;

  // In a pipeline, forward() runs only the last stage. This first sends a step of the model's own pass through the
  // others, and does not wait for them. Steps reach forward() in the order in which they were started.
  virtual void start(const Step& /*step*/) {}
  // The earlier stage that forward() is waiting for, if any. Any thread may ask.
  virtual int awaited_stage() const { return kAbsent; }
};

}  // namespace nibble
