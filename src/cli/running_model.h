#pragma once

#include "cli/flags/options.h"
#include "engine/engine.h"
#include "engine/ranks/loaded_model.h"
#include "engine/replicas.h"

namespace nibble {

// A model, loaded and taking requests.
class RunningModel {
 public:
  RunningModel(const LoadPlan& plan, const ModelOptions& options);

  Generator& generator() { return replicas_ ? static_cast<Generator&>(*replicas_) : loaded_.front()->engine; }
  // Of the first replica among those with the least room for an image, since any may be sent one.
  const MemoryPlan& memory();
  // Of the first replica, and only while no request is running.
  Backend& backend() { return leader().backend(); }
  double head_share_read() { return leader().executable().head_share_read(); }

 private:
  struct Loaded {
    Loaded(const LoadPlan& plan, const ModelOptions& options, const Placement& placement);

    LoadedModel model;
    Engine engine;
  };

  Rank& leader() { return loaded_.front()->model.leader(); }

  std::vector<std::unique_ptr<Loaded>> loaded_;
  std::optional<Replicas> replicas_;  // if there are several
};

}  // namespace nibble
