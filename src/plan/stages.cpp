#include "plan/stages.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>

#include "plan/program/bytes_read.h"
#include "plan/tower/tower_memory.h"

namespace nibble {
namespace {

int layers_of(const LoadPlan& plan) { return static_cast<int>(plan.spec->decoder.layers.size()); }

int64_t wanted_context(const LoadPlan& plan, const MemoryOptions& options) {
  return options.context != 0 ? options.context : std::min<int64_t>(plan.spec->default_context, kModestContext);
}

// For a modest context, and for any tower.
bool has_room(const LoadPlan& plan, const MemoryPlan& memory, const MemoryOptions& options) {
  return memory.longest_context >= std::min(wanted_context(plan, options), plan.spec->max_context) &&
         (!wants_tower(plan, options) || memory.tower.max_tokens != 0);
}

// The sizes that the user chose for caches do not decide what leaves the GPU.
MemoryOptions without_caches(MemoryOptions options) {
  options.cache_bytes = options.host_cache_bytes = options.expert_cache.bytes = 0;
  return options;
}

// One more than there are cuts.
std::vector<Stage> stages_between(const LoadPlan& plan, const std::vector<int>& cuts) {
  std::vector<Stage> stages;
  for (size_t index = 0; index <= cuts.size(); ++index) {
    const int first = index == 0 ? 0 : cuts[index - 1];
    const int end = index == cuts.size() ? layers_of(plan) : cuts[index];
    stages.push_back({{first, end - first}, index == 0, index == cuts.size()});
  }
  return stages;
}

struct Need {
  int64_t weights = 0;
  int64_t cache = 0;  // of one sequence
};

// What rank 0 needs for the model up to each allowed cut, after nothing and before the total.
std::vector<Need> bytes_up_to_cuts(const LoadPlan& plan, const DeviceCosts& costs, int64_t context) {
  std::vector<Need> sums(1);
  for (const Stage& piece : stages_between(plan, allowed_cuts(plan))) {
    const Program program = lower_stage(plan, {.costs = &costs}, piece).program;
    Need sum = sums.back();
    for (const ProgramMatrix& matrix : program.matrices) sum.weights += costs.matrix_bytes(matrix.encoding);
    sum.weights += plan.adapters.slots * lay_out_adapters(plan.adapters, program, costs.decoded_codes()).slot_bytes;
    for (const KvCache& cache : program.caches) {
      sum.cache += costs.page_bytes(cache) * CacheLayout{{cache.mask}}.pages_held(context);
    }
    sum.cache += int64_t{program.state.blocks} * program.state.block_bytes;
    sums.push_back(sum);
  }
  return sums;
}

// Weighs the pieces between allowed cuts once, for any number of plans.
class Cutter {
 public:
  Cutter(const LoadPlan& plan, const StageDevice& last, MemoryOptions options)
      : plan_(plan), sums_(bytes_up_to_cuts(plan, *last.costs, wanted_context(plan, options))) {
    options.context = wanted_context(plan, options);
    options.step_tokens = options.step_tokens != 0 ? options.step_tokens : kUsualStepTokens;
    if (wants_tower(plan, options)) {
      const TowerMemory tower = plan_tower_memory(plan, *last.costs, last.budget, options);
      sums_.back().weights += tower.weights + tower.workspace;  // it goes with the head
    }
    Findings ignored;
    workspace_ = plan_memory(plan, *last.costs, last.budget, without_tower(options), ignored).ranks.front().workspace;
  }

  // How many sequences the devices could hold, if layers could be cut anywhere.
  double capacity(std::span<const StageDevice> devices, std::optional<int> host_layers) const {
    const Need& before = sums_[start_after(host_layers)];
    auto spare = static_cast<double>(before.weights - sums_.back().weights);
    for (const StageDevice& device : devices.subspan(host_layers ? 1 : 0)) spare += room_of(device);
    return std::max(spare / static_cast<double>(std::max<int64_t>(sums_.back().cache - before.cache, 1)), 1.0);
  }

  // With a cache for so many sequences, the fullest stage is left as empty as it can be, and the others are evened out.
  std::vector<int> cuts(std::span<const StageDevice> devices, std::optional<int> host_layers,
                        double sequences = 1) const {
    const auto load = [&](size_t index) {
      return static_cast<double>(sums_[index].weights) + sequences * static_cast<double>(sums_[index].cache);
    };
    std::vector<std::optional<Split>> best(sums_.size());  // for the pieces before each index
    best[start_after(host_layers)] = Split{.cuts = host_layers ? std::vector{*host_layers} : std::vector<int>()};
    for (const StageDevice& device : devices.subspan(host_layers ? 1 : 0)) {
      const double room = room_of(device);
      std::vector<std::optional<Split>> next(sums_.size());
      for (size_t end = 1; end < sums_.size(); ++end) {
        for (size_t first = 0; first < end; ++first) {
          if (!best[first]) continue;
          const double fill = (load(end) - load(first)) / room;
          const std::pair cost(std::max(best[first]->cost.first, fill), best[first]->cost.second + fill * fill * room);
          if (next[end] && next[end]->cost <= cost) continue;
          next[end] = Split{cost, best[first]->cuts};
          if (end <= allowed_.size()) next[end]->cuts.push_back(allowed_[end - 1]);
        }
      }
      best = std::move(next);
    }
    return best.back().value().cuts;
  }

 private:
  static constexpr int kUsualStepTokens = 2048;

  struct Split {
    std::pair<double, double> cost;
    std::vector<int> cuts;
  };

  size_t start_after(std::optional<int> host_layers) const {
    return host_layers ? std::ranges::find(allowed_, *host_layers) - allowed_.begin() + 1 : 0;
  }
  double room_of(const StageDevice& device) const {
    return static_cast<double>(std::max<int64_t>(device.budget.bytes - workspace_, 1));
  }

  const LoadPlan& plan_;
  std::vector<int> allowed_ = allowed_cuts(plan_);
  std::vector<Need> sums_;
  int64_t workspace_ = 0;
};

MemoryPlan plan_with_cuts(const LoadPlan& plan, std::vector<StageDevice> devices, const std::vector<int>& cuts,
                          const MemoryOptions& options, Findings& findings) {
  for (size_t index = 0; const Stage& stage : stages_between(plan, cuts)) devices[index++].stage = stage;
  return plan_memory(plan, devices, options, findings);
}

// Stages that are even in weights take even times. They give way to cuts that leave more cache.
std::vector<int> best_cuts(const LoadPlan& plan, const std::vector<StageDevice>& devices,
                           std::optional<int> host_layers, const MemoryOptions& options) {
  const Cutter cutter(plan, devices.back(), options);
  const std::vector<int> even = cutter.cuts(devices, host_layers);
  const std::vector<int> full = cutter.cuts(devices, host_layers, cutter.capacity(devices, host_layers));
  const auto worth = [&](const std::vector<int>& cuts) {
    Findings findings;
    const MemoryPlan memory = plan_with_cuts(plan, devices, cuts, options, findings);
    return std::tuple(findings.ok(), memory.tower.max_tokens, memory.limits.context, memory.pages);
  };
  return devices.back().budget.gpu && full != even && worth(full) > worth(even) ? full : even;
}

// That leave the GPUs room.
std::optional<int> fewest_host_layers(const LoadPlan& plan, const std::vector<StageDevice>& devices,
                                      const std::vector<int>& choices, const MemoryOptions& options) {
  const Cutter cutter(plan, devices.back(), options);
  const auto fewest = std::ranges::partition_point(choices, [&](int layers) {
    Findings ignored;
    return !has_room(plan, plan_with_cuts(plan, devices, cutter.cuts(devices, layers), options, ignored), options);
  });
  return fewest == choices.end() ? std::nullopt : std::optional(*fewest);
}

std::vector<int> users_cuts(const PlanOptions& options) {
  std::vector<int> cuts(options.stage_layers.size());
  std::partial_sum(options.stage_layers.begin(), options.stage_layers.end(), cuts.begin());
  if (!cuts.empty()) cuts.pop_back();
  return cuts;
}

std::string describe_offload(const LoadPlan& plan, const MemoryPlan& memory, const DeviceCosts& cpu) {
  const Stage& stage = memory.stages.front().stage;
  if (stage.layers.empty()) return "the embedding is in host memory, to leave the GPU room for the rest";
  int64_t weights = 0;
  double read = 0;
  for (int rank = 0; rank < plan.options.ranks; ++rank) {
    weights += memory.ranks[rank].weights;
    read += bytes_read(lower_stage(plan, {rank}, stage).program, cpu, 1, 0, 1);
  }
  return fmt::format(
      "the CPU runs the embedding and {} of the {} layers, with {} of weights, which is much slower than the GPU. If "
      "the host reads {:.0f} GB/s, a stream gets at most {:.0f} tokens/s. --cpu-offload-gb 0 forbids this",
      stage.layers.count, layers_of(plan), format_bytes(weights), kUsualHostBandwidth / 1e9,
      std::max(kUsualHostBandwidth / read, 1.0));
}

}  // namespace

bool wants_tower(const LoadPlan& plan, const MemoryOptions& options) { return plan.tower && options.image_tokens != 0; }

MemoryOptions without_tower(MemoryOptions options) {
  options.image_tokens = 0;
  return options;
}

std::vector<int> allowed_cuts(const LoadPlan& plan) {
  std::vector<int> cuts(layers_of(plan) + 1);
  std::iota(cuts.begin(), cuts.end(), 0);
  const auto keep_together = [&](const LayerSpec& layer, int reader) {
    for (const BlockSpec& block : layer) {
      const auto* attention = std::get_if<AttentionSpec>(&block.body);
      if (attention == nullptr || attention->math.kv_source != KvSource::other_layer) continue;
      std::erase_if(cuts, [&](int cut) { return cut > attention->cache_layer && cut <= reader; });
    }
  };
  for (int layer = 0; layer < layers_of(plan); ++layer) keep_together(plan.spec->decoder.layers[layer], layer);
  if (plan.drafter && plan.drafter->spec && plan.drafter->spec->drafter->method == DraftMethod::assistant) {
    for (const LayerSpec& layer : plan.drafter->spec->decoder.layers) keep_together(layer, layers_of(plan));
  }
  return cuts;
}

void check_stages(const LoadPlan& plan) {
  const PlanOptions& options = plan.options;
  const std::vector<int> allowed = allowed_cuts(plan);
  if (options.stages > std::ssize(allowed) + 1) {
    fail("--pipeline-parallel-size is {}, but this model can be cut into at most {} stages", options.stages,
         allowed.size() + 1);
  }
  const std::vector<int>& layers = options.stage_layers;
  if (layers.empty()) return;
  if (std::ssize(layers) != options.stages || std::reduce(layers.begin(), layers.end()) != layers_of(plan)) {
    fail("VLLM_PP_LAYER_PARTITION is {}, but must deal {} layers to {} stages", fmt::join(layers, ","), layers_of(plan),
         options.stages);
  }
  for (const int cut : users_cuts(options)) {
    if (std::ranges::binary_search(allowed, cut)) continue;
    fail("VLLM_PP_LAYER_PARTITION cuts after {} layers, across keys and values that are shared. A cut may follow {}",
         cut, fmt::join(allowed, ", "));
  }
}

MemoryPlan plan_stages(const LoadPlan& plan, std::vector<StageDevice> devices, std::optional<int> host_layers,
                       const MemoryOptions& options, Findings& findings) {
  const bool chooses = devices.size() > 1 && plan.options.stage_layers.empty();
  std::vector<int> cuts = chooses ? best_cuts(plan, devices, host_layers, options) : users_cuts(plan.options);
  if (Findings ignored; chooses && wants_tower(plan, options) &&
                        plan_with_cuts(plan, devices, cuts, options, ignored).tower.max_tokens == 0) {
    cuts = best_cuts(plan, devices, host_layers, without_tower(options));
  }
  MemoryPlan memory = plan_with_cuts(plan, devices, cuts, options, findings);
  if (host_layers && findings.ok()) findings.notes.add(describe_offload(plan, memory, *devices.front().costs));
  return memory;
}

bool fits_at_all(const LoadPlan& plan, const std::vector<StageDevice>& devices, const MemoryOptions& options) {
  Findings ignored;
  return plan_stages(plan, devices, std::nullopt, without_caches(options), ignored).longest_context != 0;
}

int64_t experts_for_host(const LoadPlan& plan, const std::vector<StageDevice>& devices,
                         std::optional<int64_t> offload_bytes, MemoryOptions options) {
  const DeviceCosts& costs = *devices.front().costs;
  Program program = lower(plan, {.costs = &costs});
  const HostExpertSizes all = move_experts_to_host(program, costs, std::numeric_limits<int64_t>::max());
  // The CPU adds no adapter to an expert.
  if (all.layers == 0 || plan.adapters.slots != 0) return 0;
  if (offload_bytes) return *offload_bytes;

  options = without_caches(options);
  // Whole layers are moved, and the last may be twice the usual size.
  const int64_t room = devices.front().budget.host_bytes;
  options.host_expert_bytes = all.bytes <= room ? room : room - 2 * all.bytes / all.layers;
  if (options.host_expert_bytes <= 0) return 0;
  Findings ignored;
  const MemoryPlan memory = plan_stages(plan, devices, std::nullopt, options, ignored);
  return has_room(plan, memory, options) ? options.host_expert_bytes : 0;
}

std::optional<int> layers_for_host(const LoadPlan& plan, std::vector<StageDevice> devices,
                                   std::optional<int64_t> offload_bytes, const MemoryOptions& options) {
  // The GPUs' stages need cuts of their own.
  std::vector<int> choices = allowed_cuts(plan);
  choices.resize(choices.size() + 1 - plan.options.stages);
  if (offload_bytes) {
    if (choices.empty()) fail("--cpu-offload-gb needs a stage, and --pipeline-parallel-size has taken them all");
    const std::vector<Need> sums = bytes_up_to_cuts(plan, *devices.back().costs, 0);
    const size_t enough = std::ranges::lower_bound(sums.begin() + 1, sums.end(), *offload_bytes * plan.options.stages,
                                                   {}, &Need::weights) -
                          (sums.begin() + 1);
    return choices[std::min(enough, choices.size() - 1)];
  }

  // If the host lacks the memory, the real plan says so.
  devices.front().budget.bytes = std::numeric_limits<int64_t>::max() / 2;
  return fewest_host_layers(plan, devices, choices, without_caches(options));
}

}  // namespace nibble
