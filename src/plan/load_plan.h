#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/findings.h"
#include "checkpoint/config.h"
#include "checkpoint/hub/resolve.h"
#include "models/head.h"
#include "plan/adapters/adapter_plan.h"
#include "plan/binding.h"
#include "plan/sharding.h"
#include "plan/speculation.h"

namespace nibble {

struct TowerOptions {
  bool wanted = false;     // by the command
  std::string refused_by;  // the flag that leaves it out, if any
  Config overrides;        // laid over the image processor's settings
};

struct PlanOptions {
  Config overrides;  // laid over config.json
  TaskOptions task;
  int ranks = 1;
  bool expert_parallel = false;
  bool fp8_cache = false;
  bool random_weights = false;
  bool w8a8 = true;                       // a device may quantize activations where the checkpoint does
  bool must_be_quantized = false;         // unless it is quantized at load
  std::optional<CodeKind> quantize;       // an unquantized checkpoint's layers
  std::optional<CodeKind> quantize_rest;  // whatever any checkpoint has in 16 bits
  bool keeps_layer_outputs = false;
  TowerOptions tower;
  Speculation speculation;
  std::function<ModelHeaders()> find_drafter;  // if one was named
  int stages = 1;                              // of a pipeline, each of which has all those ranks
  std::vector<int> stage_layers;               // if the user has dealt them out
  AdapterOptions adapters;
};

// What will be loaded from where, worked out from configs and headers alone. `check` prints it and `serve` carries
// it out. With problems, it holds as much as could be found.
struct LoadPlan {
  PlanOptions options;
  Findings findings;
  std::string quantization;
  std::optional<ModelSpec> spec;
  std::unique_ptr<TensorStore> store;  // backends may use its files in place
  std::optional<Binding> binding;
  std::vector<RankShard> shards;
  uint64_t fingerprint = 0;           // of the config, the headers and the options
  std::unique_ptr<LoadPlan> drafter;  // whose findings are among these
  std::unique_ptr<LoadPlan> tower;    // whose tensors are in this store. Rank 0 holds all of it
  std::string why_no_tower = "it has no vision tower";
  AdapterPlan adapters;

  // What a matrix is quantized to at load, if anything.
  std::optional<CodeKind> codes_at_load(MatrixId id, int expert = 0) const;
  // "ngram, up to 4 drafts a step"; empty without drafting.
  std::string describe_drafting() const;
};

// Tables of tokens, routers and gates are not: they are a small part of what a step reads, and their errors count for
// more.
bool is_worth_quantizing(const MatrixSpec& matrix);

LoadPlan plan_load(const std::filesystem::path& folder, const PlanOptions& options);

}  // namespace nibble
