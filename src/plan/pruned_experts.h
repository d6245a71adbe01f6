#pragma once

#include "base/findings.h"
#include "checkpoint/tensor_store.h"
#include "models/model_spec.h"

namespace nibble {

// Gives each layer as many experts as its stored router has outputs, where that is fewer than the config says. Pruning
// leaves each layer its own number, and every tool records those under a key of its own, or not at all.
void fit_pruned_experts(ModelSpec& spec, const TensorStore& store, FindingList& notes);

}  // namespace nibble
