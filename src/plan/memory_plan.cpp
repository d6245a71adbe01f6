#include "plan/memory_plan.h"

#include <algorithm>

#include "base/numbers.h"
#include "plan/lowering.h"
#include "plan/tower/tower_memory.h"

namespace nibble {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;
constexpr int64_t kUsualCpuCacheBytes = 4 * kGiB;
constexpr int64_t kLargeGpuBytes = 60 * kGiB;
constexpr int kRowsBesideWholePrompt = 128;  // so that a query need not wait for a queue of the longest passages
constexpr int kMaxDraftRows = 256;  // in a step. Larger batches gain little from drafts, and each takes a row of logits
constexpr int kMinOutputRows = 64;  // a scored prompt advances by this many tokens a step, at least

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
  MemoryPlanner(const LoadPlan& plan, const DeviceCosts& costs, const MemoryBudget& budget,
                const MemoryOptions& options, const TowerMemory& tower = {})
      : plan_(plan),
        spec_(*plan.spec),
        costs_(costs),
        options_(options),
        result_{.budget = budget, .whole_prompts = spec_.decoder.needs_whole_prompts(), .tower = tower} {
    for (int rank = 0; rank < plan.options.ranks; ++rank) ranks_.push_back(measure_rank(rank));
    result_.layout.lookback = plan.options.speculation.starts_at_state() ? 1 : 0;
    result_.layout.lookahead = plan.options.speculation.shifts_tokens() ? 1 : 0;
  }

  MemoryPlan finish(Findings& findings) {
    const bool extends = options_.allow_long_context && !spec_.decoder.learned_positions;
    const int64_t allowed = extends ? std::max(spec_.max_context, options_.context) : spec_.max_context;
    result_.longest_context =
        largest_that(allowed, [&](int64_t context) { return fits(context, 0, options_.cache_bytes); });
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
    return result_;
  }

 private:
  struct Rank {
    int64_t weights = 0;
    WorkShape work;
    std::vector<BufferShape> buffers;
    int64_t page_bytes = 0;
  };

  Rank measure_rank(int index) {
    Program program = lower(plan_, {.rank = index, .costs = &costs_});
    if (index == 0) result_.layout = lay_out_caches(program.caches, costs_);
    const PoolShape page = result_.layout.place(program.caches, costs_, 1, program.state);
    result_.layout.state_pages = std::max(result_.layout.state_pages, page.pages_for(program.state));
    Rank rank{.work = work_shape(program), .buffers = program.buffers, .page_bytes = page.bytes()};
    for (const ProgramMatrix& matrix : program.matrices) rank.weights += costs_.matrix_bytes(matrix.encoding);
    for (const ProgramVector& vector : program.vectors) {
      for (const Range part : vector.parts) rank.weights += part.count * 4;
    }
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
    const MemoryBudget& budget = result_.budget;
    const int usual_tokens = !budget.gpu ? 512 : budget.bytes >= kLargeGpuBytes ? 8192 : 2048;
    const int sequences = options_.sequences != 0 ? options_.sequences : budget.gpu ? 256 : 128;
    const int wanted = options_.step_tokens != 0 ? options_.step_tokens : std::max(usual_tokens, sequences);
    const int64_t least = result_.whole_prompts ? context + kRowsBesideWholePrompt : 1;
    const auto tokens = static_cast<int>(std::min(std::max<int64_t>(wanted, least), context * sequences));
    return {.tokens = tokens + result_.tower.spare_rows(),
            .sequences = std::min(sequences, tokens),
            .output_rows =
                std::min(std::max(sequences + std::min(sequences * drafts(), kMaxDraftRows), kMinOutputRows), tokens),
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
    RankMemory memory{rank.weights, result_.budget.runtime_bytes + costs_.scratch_bytes(rank.work, limits),
                      rank.page_bytes * pool_pages(limits, wanted)};
    for (const BufferShape& shape : rank.buffers) memory.workspace += costs_.buffer_bytes(shape, limits.tokens);
    if (&rank == &ranks_.front()) {
      memory.weights += result_.tower.weights;
      memory.workspace += result_.tower.workspace;
    }
    return memory;
  }

  bool fits(int64_t context, int64_t wanted, int64_t cache_limit) const {
    const StepLimits limits = limits_for(context);
    return std::ranges::all_of(ranks_, [&](const Rank& rank) {
      const RankMemory memory = memory_at(rank, limits, wanted);
      return memory.total() <= result_.budget.bytes && (cache_limit == 0 || memory.cache <= cache_limit);
    });
  }

  void fill(int64_t context) {
    constexpr int64_t kMaxPages = int64_t{1} << 24;
    int64_t cache_limit = options_.cache_bytes;
    if (cache_limit == 0 && !result_.budget.gpu) {
      cache_limit =
          options_.cpu_cache_bytes != 0 ? options_.cpu_cache_bytes : kUsualCpuCacheBytes / plan_.options.ranks;
    }
    const int64_t wanted = largest_that(kMaxPages, [&](int64_t pages) { return fits(context, pages, cache_limit); });
    result_.limits = limits_for(context);
    result_.pages = static_cast<int>(pool_pages(result_.limits, wanted));
    for (const Rank& rank : ranks_) result_.ranks.push_back(memory_at(rank, result_.limits, wanted));
  }

  void report_shortage(int64_t context, Findings& findings) const {
    const RankMemory fullest = std::ranges::max(result_.ranks, {}, &RankMemory::total);
    const std::string needs = fmt::format(
        "{} needs {} for weights, {} of workspace and {} of KV cache{}, and has {}{}",
        ranks_.size() == 1 ? "it" : "a rank", format_bytes(fullest.weights), format_bytes(fullest.workspace),
        format_bytes(fullest.cache), result_.layout.state_pages == 0 ? "" : " and recurrent state",
        format_bytes(result_.budget.bytes),
        options_.cache_bytes != 0 ? fmt::format(", of which the cache may take {}", format_bytes(options_.cache_bytes))
                                  : "");
    if (result_.longest_context == 0 && options_.cache_bytes != 0 && fullest.total() <= result_.budget.bytes) {
      findings.problems.add(fmt::format("the KV cache holds no token: {}. Raise --kv-cache-memory-bytes", needs));
    } else if (result_.longest_context == 0) {
      findings.problems.add(fmt::format(
          "the model does not fit in memory: {}. {}", needs,
          result_.budget.gpu ? "Split it over more GPUs with --tensor-parallel-size, or raise --gpu-memory-utilization"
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
  const DeviceCosts& costs_;
  MemoryOptions options_;
  MemoryPlan result_;
  std::vector<Rank> ranks_;
};

// Nothing if the tower would leave the model too little.
std::optional<MemoryPlan> plan_with_tower(const LoadPlan& plan, const DeviceCosts& costs, const MemoryBudget& budget,
                                          const MemoryOptions& options, Findings& findings) {
  constexpr int64_t kUsefulContext = 4096;
  const TowerMemory tower = plan_tower_memory(plan, costs, budget, options);
  Findings own;
  MemoryPlan memory = MemoryPlanner(plan, costs, budget, options, tower).finish(own);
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
  if (plan.tower && options.image_tokens != 0) {
    if (std::optional<MemoryPlan> memory = plan_with_tower(plan, costs, budget, options, findings)) return *memory;
  }
  MemoryPlan memory = MemoryPlanner(plan, costs, budget, options).finish(findings);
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
  constexpr int kModestContext = 16384;
  options.context = options.context == 0 ? std::min(alone.limits.context, kModestContext) : alone.limits.context;
  if (options.cache_bytes == 0) options.cache_bytes = 1;  // a pool always holds one sequence
  Findings ignored;
  const MemoryPlan least = MemoryPlanner(plan, costs, alone.budget, options, alone.tower).finish(ignored);
  return std::ranges::max(least.ranks, {}, &RankMemory::total).total();
}

int64_t MemoryPlan::max_concurrency() const {
  return std::min<int64_t>(pages / layout.pages_held(limits.context), limits.sequences);
}

}  // namespace nibble
