#pragma once

#include <cstdint>
#include <vector>

#include "backend/devices.h"
#include "plan/memory_plan.h"

namespace nibble {

// Where and how the ranks run.
struct Placement {
  DeviceKind device = DeviceKind::cpu;
  std::vector<int> gpus;  // for each rank of this machine; empty counts up from 0
  Precision precision = Precision::fast;
  int threads = 0;  // for all the ranks of this process; 0 is one for each core
  bool graphs = true;
  double memory_utilization = 0.92;
  int64_t device_memory = 0;  // if not 0, plan as if each device had this much
  int64_t memory_limit = 0;   // if not 0, the most that the ranks on one device may take together

  int gpu_of(int local_rank) const { return gpus.empty() ? local_rank : gpus[local_rank]; }
};

// What this thread could still take of the host's memory.
int64_t host_memory();

// What a rank may take of a device with this memory, on a machine with `local_ranks` ranks and so much `host` memory.
MemoryBudget memory_budget(const Placement& placement, const DeviceMemory& memory, int64_t host, int local_rank,
                           int local_ranks);

}  // namespace nibble
