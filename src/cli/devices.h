#pragma once

#include <span>
#include <string>
#include <vector>

#include "cli/flags/options.h"
#include "engine/model_swapper.h"

// What models will take of the devices, worked out before any is loaded.
namespace nibble {

struct FoundDevice {
  std::string name;
  DeviceMemory memory;
};

// That of the first rank, or the one that --device-memory imagines.
FoundDevice find_device(const Placement& placement, int rank = 0);

MemoryPlan plan_memory_on(const FoundDevice& device, const LoadPlan& plan, const ModelOptions& options,
                          Findings& findings);

// For each replica, with its own GPUs or its share of those that it has in common with others.
std::vector<Placement> place_replicas(const LoadPlan& plan, const Placement& placement);

// With any layers that one replica's GPUs leave to the CPU.
Placement settle_offload(const LoadPlan& plan, Placement placement, const MemoryOptions& options);

// What rank 0 of every stage holds, together.
RankMemory first_ranks(const MemoryPlan& memory);

// Of a model that has the devices to itself, or of its first replica.
MemoryPlan plan_memory_alone(const LoadPlan& plan, const ModelOptions& options, Findings& findings);

// How several models divide the devices.
struct DeviceShares {
  struct Share {
    ModelOptions options;  // which now hold the model to its share
    MemoryPlan memory;
    BytesByDevice bytes;
  };

  BytesByDevice capacity;
  std::vector<Share> shares;

  bool fit_together() const;
};

inline constexpr const char* kHostDevice = "cpu";

// For the models that `all` lists, each with its plan. Throws if one does not fit even alone.
DeviceShares share_devices(const Options& all, std::span<const LoadPlan* const> plans);

}  // namespace nibble
