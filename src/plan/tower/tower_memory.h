#pragma once

#include "plan/memory_plan.h"

namespace nibble {

// For a plan that has a tower. Where images may have any size, the largest is one that takes a modest part of the
// budget.
TowerMemory plan_tower_memory(const LoadPlan& plan, const DeviceCosts& costs, const MemoryBudget& budget,
                              const MemoryOptions& options);

}  // namespace nibble
