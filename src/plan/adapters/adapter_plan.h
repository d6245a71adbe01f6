#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/hub/resolve.h"
#include "plan/program/adapter_layout.h"

// The room that a model keeps for LoRA adapters.
namespace nibble {

class Adapter;
struct LoadPlan;

inline constexpr int kMaxAdapterSlots = 256;

struct AdapterSource {
  std::string name;
  std::string path;  // a folder or a Hub id
};

struct AdapterOptions {
  std::vector<AdapterSource> listed;
  bool expects_more = false;  // to be loaded while the model is served
  // A 0 leaves the choice to the plan.
  int slots = 0;
  int max_rank = 0;
  std::vector<std::string> modules;  // the ends of the names of those that may be adapted; empty is all
  std::function<ModelHeaders(const std::string& path)> find;
  bool reads_values = false;
};

// Unless more adapters are expected, a matrix has only the room that those listed need.
struct AdapterPlan {
  int slots = 0;           // the adapters that a step can use; 0 if there are none
  std::vector<int> ranks;  // by MatrixId
  std::vector<std::shared_ptr<const Adapter>> listed;
};

// For a plan that has its binding. The adapters' problems join its own.
void plan_adapters(LoadPlan& plan);

// A further one, which must fit the plan's room. Throws its problems.
std::shared_ptr<const Adapter> open_adapter(const LoadPlan& plan, const AdapterSource& source);

// What precedes the layers in the names of the plan's tensors.
std::string decoder_prefix(const LoadPlan& plan);

// For one rank's program.
AdapterLayout lay_out_adapters(const AdapterPlan& plan, const Program& program, CodeKind codes);

}  // namespace nibble
