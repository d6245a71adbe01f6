#pragma once

#include "backend/model_runner.h"
#include "engine/scheduler.h"

// The steps of a drafter that has weights.
namespace nibble {

// Sends those that make a batch's drafts, and has the batch's own step take them. None waits for an asynchronous
// device.
void run_drafter(ModelRunner& model, const Speculation& speculation, Batch& batch);

// The batch's rows again, each with the token after it. That is the one just sampled, if it has not been committed.
Step following_step(const Batch& batch);

}  // namespace nibble
