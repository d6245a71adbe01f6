#pragma once

#include <optional>
#include <vector>

#include "plan/memory_plan.h"

// Pipeline parallelism: where a model is cut into stages.
namespace nibble {

bool wants_tower(const LoadPlan& plan, const MemoryOptions& options);
MemoryOptions without_tower(MemoryOptions options);

// Each as the number of layers before it, ascending. At 0 a stage has only the embedding before it, and after the last
// layer only the head. None parts a layer, or a drafter, from the keys and values that it reads.
std::vector<int> allowed_cuts(const LoadPlan& plan);

// Throws an Error if the model cannot have the stages that its options ask for.
void check_stages(const LoadPlan& plan);

// Deals the layers out to these devices, whose stages are yet to be filled in, so that each is about as full as the
// others. With `host_layers`, the first is the CPU before the GPUs, and takes so many.
MemoryPlan plan_stages(const LoadPlan& plan, std::vector<StageDevice> devices, std::optional<int> host_layers,
                       const MemoryOptions& options, Findings& findings);

// With any context, however short.
bool fits_at_all(const LoadPlan& plan, const std::vector<StageDevice>& devices, const MemoryOptions& options);

// The bytes of each GPU's experts to leave in host memory: `offload_bytes`, or without that as many as the host can
// take. 0 if the model has none, or if the GPUs would still lack room for a modest context and any tower.
int64_t experts_for_host(const LoadPlan& plan, const std::vector<StageDevice>& devices,
                         std::optional<int64_t> offload_bytes, MemoryOptions options);

// How many layers the first of these devices, a CPU, must take from the GPUs after it: enough to relieve each of
// `offload_bytes`, or without that the fewest that leave them that room. Nothing if no number does.
std::optional<int> layers_for_host(const LoadPlan& plan, std::vector<StageDevice> devices,
                                   std::optional<int64_t> offload_bytes, const MemoryOptions& options);

}  // namespace nibble
