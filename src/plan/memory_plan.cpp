#include "plan/memory_plan.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/numbers.h"
#include "plan/tower/tower_memory.h"

namespace nibble {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;
constexpr int64_t kUsualCpuCacheBytes = 4 * kGiB;
constexpr int64_t kMediumGpuBytes = 10 * kGiB;
constexpr int64_t kLargeGpuBytes = 60 * kGiB;
constexpr int64_t kMaxPages = int64_t{1} << 24;
constexpr int kRowsBesideWholePrompt = 128;  // so that a query need not wait for a queue of the longest passages
constexpr int kMaxDraftRows = 256;  // in a step. Larger batches gain little from drafts, and each takes a row of logits

// The largest value from 1 to `most` that is acceptable, or 0.
template <class Predicate>
int64_t largest_that(int64_t most, const Predicate& acceptable) {
  int64_t low = 0;
  while (low < most) {
    const int64_t middle = low + (most - low + 1) / 2;
    if (acceptable(middle)) {
      low = middle;
    } else {
      most = middle - 1;
    }
  }
  return low;
}

class MemoryPlanner {
 public:
  MemoryPlanner(const LoadPlan& plan, std::span<const StageDevice> stages, const MemoryOptions& options,
                const TowerMemory& tower = {})
      : plan_(plan),
        spec_(*plan.spec),
        options_(options),
        result_{.budget = stages.back().budget, .whole_prompts = spec_.decoder.needs_whole_prompts(), .tower = tower} {
    // One scheduler deals out the pages of all the stages, so the whole model decides what they are for.
    const DeviceCosts& costs = *stages.back().costs;
    Program whole = lower(plan, {.costs = &costs});
    CacheLayout& layout = result_.layout = lay_out_caches(whole.caches, costs);
    layout.state_pages = layout.place(whole.caches, costs, 1, whole.state).pages_for(whole.state);
    layout.lookback = plan.options.speculation.starts_at_state() ? 1 : 0;
    layout.lookahead = plan.options.speculation.shifts_tokens() ? 1 : 0;
    for (const StageDevice& device : stages) {
      StagePlan& stage = result_.stages.emplace_back(StagePlan{device.stage, device.budget, layout});
      for (int rank = 0; rank < plan.options.ranks; ++rank) {
        if (stages.size() == 1 && rank == 0) {
          ranks_.push_back(measure_rank(whole, device, layout));
          continue;
        }
        Program program = lower_stage(plan, {.rank = rank, .costs = device.costs}, device.stage).program;
        if (rank == 0) stage.layout = lay_out_stage(layout, whole.caches, program.caches, costs);
        ranks_.push_back(measure_rank(program, device, stage.layout));
      }
    }
  }

  MemoryPlan finish(Findings& findings) {
    const bool extends = options_.allow_long_context && !spec_.decoder.learned_positions;
    const int64_t allowed = extends ? std::max(spec_.max_context, options_.context) : spec_.max_context;
    if (options_.host_expert_bytes != 0) size_expert_caches();
    result_.longest_context = largest_that(allowed, [&](int64_t context) { return fits(context, 0, 0); });
    int64_t context = options_.context;
    if (context == 0) context = std::min(spec_.default_context, std::max<int64_t>(result_.longest_context, 1));
    if (context > allowed) {
      findings.problems.add(
          fmt::format("--max-model-len is {}, but the model's config allows {}. Beyond that it {}", context, allowed,
                      spec_.decoder.learned_positions
                          ? "has learned no positions"
                          : "may answer badly; set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go on regardless"));
      context = allowed;
    }
    fill(context);
    report_shortage(context, findings);
    if (options_.host_expert_bytes != 0 && findings.ok()) report_host_experts(findings);
    if (options_.host_cache_bytes != 0) add_host_cache(findings);
    return result_;
  }

 private:
  struct Rank {
    int64_t weights = 0;
    WorkShape work;
    std::vector<BufferShape> buffers;
    int64_t page_bytes = 0;
    StageDevice device;
    HostExpertSizes host_experts;
    int64_t expert_cache = 0;
  };

  Rank measure_rank(Program& program, const StageDevice& device, const CacheLayout& layout) {
    const DeviceCosts& costs = *device.costs;
    const PoolShape page = layout.place(program.caches, costs, 1, program.state);
    Rank rank{.work = work_shape(program), .buffers = program.buffers, .page_bytes = page.bytes(), .device = device};
    for (const ProgramMatrix& matrix : program.matrices) rank.weights += costs.matrix_bytes(matrix.encoding);
    rank.host_experts = move_experts_to_host(program, costs, options_.host_expert_bytes);
    rank.weights -= rank.host_experts.bytes;
    for (const ProgramVector& vector : program.vectors) {
      for (const Range part : vector.parts) rank.weights += part.count * 4;
    }
    const AdapterLayout adapters = lay_out_adapters(plan_.adapters, program, costs.decoded_codes());
    result_.adapter_slots = adapters.slots;
    result_.adapter_bytes = std::max(result_.adapter_bytes, adapters.slots * adapters.slot_bytes);
    rank.weights += adapters.slots * adapters.slot_bytes;
    std::ranges::copy(adapters.scratch(), std::back_inserter(rank.buffers));
    return rank;
  }

  int drafts() const { return plan_.options.speculation.drafts; }

  // What so many sequences can hold, if they share no page.
  int64_t pages_for(int64_t sequences, int64_t context, int64_t step_tokens) const {
    const CacheLayout& layout = result_.layout;
    const int64_t windows = std::ranges::count_if(layout.groups, [](const Mask& mask) { return mask.span != 0; });
    return sequences * (layout.pages_held(context, 1 + 2 * drafts()) + windows) +
           windows * ceil_div(step_tokens, kPageTokens);
  }

  StepLimits limits_for(int64_t context) const {
    const MemoryBudget& budget = result_.stages.front().budget;
    // Stages work on different chunks of a prompt at once, so those are better short.
    int usual_tokens = !budget.gpu ? 512 : budget.bytes >= kLargeGpuBytes && !result_.pipelined() ? 8192 : 2048;
    // Each chunk brings the experts from the host again.
    if (options_.host_expert_bytes != 0) usual_tokens = budget.bytes >= kMediumGpuBytes ? 8192 : 4096;
    const int sequences = options_.sequences != 0 ? options_.sequences : budget.gpu ? 256 : 128;
    const int wanted = options_.step_tokens != 0 ? options_.step_tokens : std::max(usual_tokens, sequences);
    const int64_t least = result_.whole_prompts ? context + kRowsBesideWholePrompt : 1;
    const auto tokens = static_cast<int>(std::min(std::max<int64_t>(wanted, least), context * sequences));
    return {.tokens = tokens + result_.tower.spare_rows(),
            .sequences = std::min(sequences, tokens),
            .output_rows = std::min(
                std::max(sequences + std::min(sequences * drafts(), kMaxDraftRows), options_.scored_tokens), tokens),
            .context = static_cast<int>(context),
            .cache_groups = result_.layout.tables(),
            .table_entries = pages_for(sequences, context, tokens + result_.tower.spare_rows()) +
                             int64_t{kStateTables - 1} * sequences * result_.layout.state_pages};
  }

  // A pooling model frees a sequence with its prompt, so it has use for little more than the two steps in flight.
  int64_t pages_to_pool(const StepLimits& limits) const {
    return pages_for(1, limits.context, limits.tokens) +
           2 * pages_for(limits.sequences, ceil_div(limits.tokens, limits.sequences) + kPageTokens, limits.tokens);
  }

  // Enough for one longest sequence and a state that it starts from, and no more than a full batch can use. One
  // sequence more than that lets a finished prompt stay cached meanwhile.
  int64_t pool_pages(const StepLimits& limits, int64_t wanted) const {
    if (spec_.decoder.pooler) wanted = std::min(wanted, pages_to_pool(limits));
    return std::max(result_.layout.pages_held(limits.context, limits.tokens) + result_.layout.state_pages,
                    std::min(wanted, pages_for(limits.sequences + 1, limits.context, limits.tokens) +
                                         int64_t{limits.sequences} * result_.layout.state_pages));
  }

  RankMemory memory_at(const Rank& rank, const StepLimits& limits, int64_t wanted) const {
    const DeviceCosts& costs = *rank.device.costs;
    RankMemory memory{rank.weights,
                      rank.device.budget.runtime_bytes + costs.scratch_bytes(rank.work, limits),
                      rank.page_bytes * pool_pages(limits, wanted),
                      rank.expert_cache,
                      0,
                      rank.host_experts};
    for (const BufferShape& shape : rank.buffers) memory.workspace += costs.buffer_bytes(shape, limits.tokens);
    if (&rank == &ranks_[ranks_.size() - plan_.options.ranks]) {  // the first of the last stage
      memory.weights += result_.tower.weights;
      memory.workspace += result_.tower.workspace;
    }
    return memory;
  }

  bool fits(int64_t context, int64_t wanted, int64_t cpu_cache_limit) const {
    const StepLimits limits = limits_for(context);
    return std::ranges::all_of(ranks_, [&](const Rank& rank) {
      const RankMemory memory = memory_at(rank, limits, wanted);
      const MemoryBudget& budget = rank.device.budget;
      const int64_t cache_limit = options_.cache_bytes != 0 || budget.gpu ? options_.cache_bytes : cpu_cache_limit;
      return memory.total() <= budget.bytes && (cache_limit == 0 || memory.cache <= cache_limit);
    });
  }

  void fill(int64_t context) {
    const int64_t cpu_ranks = result_.offloads() ? plan_.options.ranks : std::ssize(ranks_);
    const int64_t cache_limit =
        options_.cpu_cache_bytes != 0 ? options_.cpu_cache_bytes : kUsualCpuCacheBytes / cpu_ranks;
    const int64_t wanted = largest_that(kMaxPages, [&](int64_t pages) { return fits(context, pages, cache_limit); });
    result_.limits = limits_for(context);
    result_.pages = static_cast<int>(pool_pages(result_.limits, wanted));
    for (const Rank& rank : ranks_) result_.ranks.push_back(memory_at(rank, result_.limits, wanted));
  }

  // The KV cache has one sequence of a modest length, and an eighth of what is left.
  void size_expert_caches() {
    const StepLimits limits =
        limits_for(options_.context != 0 ? options_.context : std::min<int64_t>(spec_.default_context, kModestContext));
    for (Rank& rank : ranks_) {
      const RankMemory least = memory_at(rank, limits, 0);
      const int64_t spare = rank.device.budget.bytes - least.total();
      const int64_t usual = options_.cache_bytes != 0 ? spare + least.cache - options_.cache_bytes : spare / 8 * 7;
      const int64_t asked = options_.expert_cache.bytes;
      rank.expert_cache = std::clamp<int64_t>(asked != kAbsent ? asked : usual, 0, rank.host_experts.bytes);
    }
  }

  void report_host_experts(Findings& findings) const {
    HostExpertSizes all;
    int64_t caches = 0;
    int64_t room = 0;
    for (size_t index = 0; const Rank& rank : ranks_) {
      all.layers += index++ % plan_.options.ranks == 0 ? rank.host_experts.layers : 0;
      all.bytes += rank.host_experts.bytes;
      all.token_bytes += rank.host_experts.token_bytes;
      caches += rank.expert_cache;
      room += rank.device.budget.host_bytes;
    }
    if (all.bytes <= room) return findings.notes.add(describe_host_experts(all, caches));
    findings.problems.add(
        fmt::format("the experts need {} of host memory, and it has {} to spare. Lower --cpu-offload-gb",
                    format_bytes(all.bytes), format_bytes(room)));
  }

  // Every rank keeps its own part of each page.
  void add_host_cache(Findings& findings) {
    if (spec_.decoder.needs_whole_prompts()) {
      return findings.notes.add("--kv-offloading-size has no effect: this model reuses no prefix");
    }
    int64_t page_bytes = 0;
    for (const Rank& rank : ranks_) page_bytes += rank.page_bytes;
    result_.host_pages = static_cast<int>(std::min(options_.host_cache_bytes / page_bytes, kMaxPages));
    int64_t room = 0;
    for (size_t index = 0; index < ranks_.size(); ++index) {
      const MemoryBudget& budget = ranks_[index].device.budget;
      result_.ranks[index].host_cache = result_.host_pages * ranks_[index].page_bytes;
      room += budget.host_bytes - (budget.gpu ? ranks_[index].host_experts.bytes : result_.ranks[index].total());
    }
    if (!findings.ok()) return;
    if (result_.host_pages * page_bytes > room) {
      findings.problems.add(fmt::format("--kv-offloading-size asks for {}, but the host has {} to spare. Lower it",
                                        format_bytes(options_.host_cache_bytes),
                                        format_bytes(std::max<int64_t>(room, 0))));
    } else if (result_.host_pages <= result_.pages) {
      findings.notes.add(
          fmt::format("--kv-offloading-size is {}, and will seldom help unless it exceeds the KV cache's own {}",
                      format_bytes(options_.host_cache_bytes), format_bytes(result_.pages * page_bytes)));
    }
  }

  void report_shortage(int64_t context, Findings& findings) const {
    const auto excess = [&](size_t rank) { return result_.ranks[rank].total() - ranks_[rank].device.budget.bytes; };
    const size_t worst = std::ranges::max(std::views::iota(size_t{0}, ranks_.size()), {}, excess);
    const RankMemory& fullest = result_.ranks[worst];
    const MemoryBudget& budget = ranks_[worst].device.budget;
    std::string who = plan_.options.ranks == 1 ? "it" : "a rank";
    if (result_.pipelined()) {
      who = fmt::format("{}stage {}{}", plan_.options.ranks == 1 ? "" : "a rank of ", worst / plan_.options.ranks,
                        result_.offloads() && !budget.gpu ? ", on the CPU," : "");
    }
    const std::string needs = fmt::format(
        "{} needs {} for weights, {} of workspace and {} of KV cache{}, and has {}{}", who,
        format_bytes(fullest.weights + fullest.expert_cache), format_bytes(fullest.workspace),
        format_bytes(fullest.cache), result_.layout.state_pages == 0 ? "" : " and recurrent state",
        format_bytes(budget.bytes),
        options_.cache_bytes != 0 ? fmt::format(", of which the cache may take {}", format_bytes(options_.cache_bytes))
                                  : "");
    if (context > result_.longest_context && result_.adapter_slots != 0) {
      findings.notes.add(
          fmt::format("adapters take {}. --max-loras, --max-lora-rank and --lora-target-modules limit that",
                      format_bytes(result_.adapter_bytes)));
    }
    if (result_.longest_context == 0 && options_.cache_bytes != 0 && fullest.total() <= budget.bytes) {
      findings.problems.add(fmt::format("the KV cache holds no token: {}. Raise --kv-cache-memory-bytes", needs));
    } else if (result_.longest_context == 0) {
      findings.problems.add(fmt::format(
          "the model does not fit in memory: {}. {}", needs,
          budget.gpu ? "Split it over more GPUs with --tensor-parallel-size or --pipeline-parallel-size, or raise "
                       "--gpu-memory-utilization"
                     : "Free some memory, or choose a smaller model"));
    } else if (context > result_.longest_context) {
      findings.problems.add(fmt::format(
          "a context of {} tokens does not fit in memory: {}. --max-model-len {} would fit{}", context, needs,
          result_.longest_context, plan_.options.fp8_cache ? "" : ", and --kv-cache-dtype fp8 allows more"));
    } else if (options_.context == 0 && context < spec_.default_context) {
      findings.notes.add(fmt::format("the context is {} tokens, the longest that fits in memory; the model allows {}",
                                     context, spec_.max_context));
    }
  }

  const LoadPlan& plan_;
  const ModelSpec& spec_;
  MemoryOptions options_;
  MemoryPlan result_;
  std::vector<Rank> ranks_;
};

// Nothing if the tower would leave the model too little.
std::optional<MemoryPlan> plan_with_tower(const LoadPlan& plan, std::span<const StageDevice> stages,
                                          const MemoryOptions& options, Findings& findings) {
  constexpr int64_t kUsefulContext = 4096;
  const TowerMemory tower = plan_tower_memory(plan, *stages.back().costs, stages.back().budget, options);
  Findings own;
  MemoryPlan memory = MemoryPlanner(plan, stages, options, tower).finish(own);
  if (!own.ok() ||
      (options.context == 0 && memory.limits.context < std::min(kUsefulContext, plan.spec->default_context))) {
    return std::nullopt;
  }
  for (const Finding& note : own.notes.items()) findings.notes.add(note.text());
  // The last few go only to keep a step within every device's limit.
  if (const int allowed = plan.tower->spec->tower->images.max_tokens(); tower.max_tokens + 1 < allowed) {
    findings.notes.add(fmt::format(
        "images are scaled down to {} tokens, though the processor allows {}. --mm-processor-kwargs chooses a size",
        tower.max_tokens, allowed));
  }
  return memory;
}

}  // namespace

MemoryPlan plan_memory(const LoadPlan& plan, const DeviceCosts& costs, const MemoryBudget& budget,
                       const MemoryOptions& options, Findings& findings) {
  return plan_memory(plan, std::array{StageDevice{&costs, budget, whole_model(plan)}}, options, findings);
}

MemoryPlan plan_memory(const LoadPlan& plan, std::span<const StageDevice> stages, const MemoryOptions& options,
                       Findings& findings) {
  if (plan.tower && options.image_tokens != 0) {
    if (std::optional<MemoryPlan> memory = plan_with_tower(plan, stages, options, findings)) return *memory;
  }
  MemoryPlan memory = MemoryPlanner(plan, stages, options).finish(findings);
  if (plan.tower && findings.ok()) findings.notes.add("the model takes no images: " + why_no_images(plan, memory));
  return memory;
}

std::string why_no_images(const LoadPlan& plan, const MemoryPlan& memory) {
  if (!plan.tower) return plan.why_no_tower;
  return memory.tower.max_tokens != 0
             ? ""
             : "its vision tower does not fit in memory beside it. A lower --max-model-len may make room";
}

int64_t least_memory(const LoadPlan& plan, const DeviceCosts& costs, const MemoryPlan& alone, MemoryOptions options) {
  options.context = options.context == 0 ? std::min(alone.limits.context, kModestContext) : alone.limits.context;
  if (options.cache_bytes == 0) options.cache_bytes = 1;  // a pool always holds one sequence
  Findings ignored;
  const std::array whole{StageDevice{&costs, alone.budget, whole_model(plan)}};
  const MemoryPlan least = MemoryPlanner(plan, whole, options, alone.tower).finish(ignored);
  return std::ranges::max(least.ranks, {}, &RankMemory::total).total();
}

int64_t MemoryPlan::max_concurrency() const {
  return std::min<int64_t>(pages / layout.pages_held(limits.context), limits.sequences);
}

}  // namespace nibble
