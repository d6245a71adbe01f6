#include "cli/running_model.h"

#include <future>

#include "base/numbers.h"
#include "cli/devices.h"

namespace nibble {
namespace {

EngineOptions engine_options(const LoadPlan& plan, const ModelOptions& options, const Placement& placement,
                             LoadedModel& model) {
  // Replicas must not repeat one another's samples.
  const uint64_t seed = options.seed.value_or(0) + (placement.replica == 0 ? 0 : mix_bits(placement.replica));
  EngineOptions engine{plan.spec->vocab,     options.prefix_caching,   options.priority_scheduling, seed,
                       options.step_timeout, plan.options.speculation, options.paces_steps};
  if (placement.replicas > 1) engine.name = fmt::format("replica {}", placement.replica);
  engine.load_adapter = [&model](const AdapterLoad& load) { model.load_adapter(load.slot, *load.adapter); };
  engine.encode_image = [&model](const Image& image) { return model.leader().tower().encode(image); };
  return engine;
}

}  // namespace

RunningModel::Loaded::Loaded(const LoadPlan& plan, const ModelOptions& options, const Placement& placement)
    : model(plan, placement, options.memory),
      engine(model, model.leader().memory(), engine_options(plan, options, placement, model)) {}

RunningModel::RunningModel(const LoadPlan& plan, const ModelOptions& options) {
  std::vector<Placement> placements = place_replicas(plan, options.placement);
  for (Placement& placement : placements) placement = settle_offload(plan, placement, options.memory);
  const auto load = [&](const Placement& placement) { return std::make_unique<Loaded>(plan, options, placement); };
  if (placements.size() == 1) {
    loaded_.push_back(load(placements.front()));
    return;
  }
  // Each on a thread of its own, whose NUMA node its engine keeps.
  std::vector<std::future<std::unique_ptr<Loaded>>> loads;
  loads.reserve(placements.size());
  for (const Placement& placement : placements) loads.push_back(std::async(std::launch::async, load, placement));
  std::vector<Replica> replicas;
  for (auto& pending : loads) {
    try {
      loaded_.push_back(pending.get());
    } catch (const Error& error) {
      fail("replica {}: {}", loaded_.size(), error.what());
    }
    const MemoryPlan& memory = loaded_.back()->model.leader().memory();
    const int64_t pages =
        std::max(memory.pages, memory.host_pages) / std::max<int64_t>(std::ssize(memory.layout.groups), 1);
    replicas.push_back(
        {&loaded_.back()->engine, options.prefix_caching && !memory.whole_prompts ? pages * kPageTokens : 0});
  }
  replicas_.emplace(replicas);
}

const MemoryPlan& RunningModel::memory() {
  const auto image_tokens = [](const auto& loaded) { return loaded->model.leader().memory().tower.max_tokens; };
  return (*std::ranges::min_element(loaded_, {}, image_tokens))->model.leader().memory();
}

}  // namespace nibble
