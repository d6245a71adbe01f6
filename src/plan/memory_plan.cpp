#include "plan/memory_plan.h"

#include <algorithm>

#include "base/numbers.h"

namespace nibble {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;
constexpr int64_t kUsualCpuCacheBytes = 4 * kGiB;
constexpr int64_t kLargeGpuBytes = 60 * kGiB;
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
                const MemoryOptions& options)
      : plan_(plan), spec_(*plan.spec), costs_(costs), options_(options), result_{.budget = budget} {
    group_layers();
    for (int rank = 0; rank < plan.options.ranks; ++rank) ranks_.push_back(measure_rank(rank));
  }

  MemoryPlan finish(Findings& findings) {
    const int64_t allowed =
        options_.allow_long_context ? std::max(spec_.max_context, options_.context) : spec_.max_context;
    result_.longest_context =
        largest_that(allowed, [&](int64_t context) { return fits(context, 0, options_.cache_bytes); });
    int64_t context = options_.context;
    if (context == 0) context = std::min(spec_.default_context, std::max<int64_t>(result_.longest_context, 1));
    if (context > allowed) {
      findings.problems.add(
          fmt::format("--max-model-len is {}, but the model's config allows {}. Beyond that it may answer badly; "
                      "set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 to go on regardless",
                      context, allowed));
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
    std::array<BufferShape, kBufferRoles> buffers;
    std::vector<int64_t> page_bytes;  // of all a group's layers
  };

  void group_layers() {
    for (const LayerSpec& layer : spec_.layers) {
      const Mask& mask = layer.attention.math.mask;
      auto group = std::ranges::find(result_.groups, mask, &CacheGroup::mask);
      if (group == result_.groups.end()) group = result_.groups.insert(group, {mask});
      result_.group_of_layer.push_back(static_cast<int>(group - result_.groups.begin()));
    }
  }

  Rank measure_rank(int index) const {
    const Encodings encodings = planned_encodings(plan_, index, costs_.column_multiple());
    Rank rank{.work = model_work(plan_, index, encodings), .buffers = buffer_shapes(spec_, plan_.shards[index])};
    for (MatrixId id = 0; id < std::ssize(encodings); ++id) {
      if (id == spec_.head && plan_.binding->head_is_embedding) continue;
      for (const Encoding& encoding : encodings[id]) rank.weights += costs_.matrix_bytes(encoding);
    }
    for (const VectorSpec& vector : spec_.vectors) rank.weights += vector.size * 4;
    rank.page_bytes.resize(result_.groups.size());
    for (int layer = 0; layer < std::ssize(spec_.layers); ++layer) {
      if (spec_.layers[layer].attention.cache_layer != layer) continue;
      const CacheShape shape = cache_shape(plan_, result_, index, layer);
      rank.page_bytes[shape.group] += costs_.page_bytes(shape);
    }
    return rank;
  }

  StepLimits limits_for(int64_t context) const {
    const MemoryBudget& budget = result_.budget;
    const int usual_tokens = !budget.gpu ? 512 : budget.bytes >= kLargeGpuBytes ? 8192 : 2048;
    const int sequences = options_.sequences != 0 ? options_.sequences : budget.gpu ? 256 : 128;
    const int wanted = options_.step_tokens != 0 ? options_.step_tokens : std::max(usual_tokens, sequences);
    const auto tokens = static_cast<int>(std::min<int64_t>(wanted, context * sequences));
    return {.tokens = tokens,
            .sequences = std::min(sequences, tokens),
            .output_rows = std::min(std::max(sequences, kMinOutputRows), tokens),
            .context = static_cast<int>(context),
            .cache_groups = static_cast<int>(result_.groups.size())};
  }

  // Each group gets `level` pages, but enough for one longest sequence and no more than a full batch can hold.
  int64_t pages_at(const CacheGroup& group, const StepLimits& limits, int64_t level) const {
    const int64_t fewest = pages_held(group.mask, limits.context, limits.tokens);
    // One sequence more lets a finished prompt stay cached while a full batch runs.
    const int64_t most =
        (limits.sequences + 1) * pages_held(group.mask, limits.context, 1) + ceil_div(limits.tokens, kPageTokens);
    return std::max(fewest, std::min(level, most));
  }

  RankMemory memory_at(const Rank& rank, const StepLimits& limits, int64_t level) const {
    WorkShape work = rank.work;
    work.limits = limits;
    RankMemory memory{rank.weights, result_.budget.runtime_bytes + costs_.scratch_bytes(work)};
    for (const BufferShape& shape : rank.buffers) {
      if (shape.width != 0) memory.workspace += costs_.buffer_bytes(shape, limits.tokens);
    }
    for (size_t group = 0; group < rank.page_bytes.size(); ++group) {
      memory.cache += rank.page_bytes[group] * pages_at(result_.groups[group], limits, level);
    }
    return memory;
  }

  bool fits(int64_t context, int64_t level, int64_t cache_limit) const {
    const StepLimits limits = limits_for(context);
    return std::ranges::all_of(ranks_, [&](const Rank& rank) {
      const RankMemory memory = memory_at(rank, limits, level);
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
    const int64_t level = largest_that(kMaxPages, [&](int64_t pages) { return fits(context, pages, cache_limit); });
    result_.limits = limits_for(context);
    for (CacheGroup& group : result_.groups) group.pages = static_cast<int>(pages_at(group, result_.limits, level));
    for (const Rank& rank : ranks_) result_.ranks.push_back(memory_at(rank, result_.limits, level));
  }

  void report_shortage(int64_t context, Findings& findings) const {
    const RankMemory fullest = std::ranges::max(result_.ranks, {}, &RankMemory::total);
    const std::string needs = fmt::format(
        "{} needs {} for weights, {} of workspace and {} of KV cache, and has {}{}",
        ranks_.size() == 1 ? "it" : "a rank", format_bytes(fullest.weights), format_bytes(fullest.workspace),
        format_bytes(fullest.cache), format_bytes(result_.budget.bytes),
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
  const DecoderSpec& spec_;
  const DeviceCosts& costs_;
  MemoryOptions options_;
  MemoryPlan result_;
  std::vector<Rank> ranks_;
};

}  // namespace

MemoryPlan plan_memory(const LoadPlan& plan, const DeviceCosts& costs, const MemoryBudget& budget,
                       const MemoryOptions& options, Findings& findings) {
  return MemoryPlanner(plan, costs, budget, options).finish(findings);
}

CacheShape cache_shape(const LoadPlan& plan, const MemoryPlan& memory, int rank, int layer) {
  const AttentionMath& math = plan.shards[rank].attention[layer].math;
  return {math.kv_heads, math.head_dim, memory.group_of_layer[layer], plan.options.fp8_cache};
}

int64_t pages_held(const Mask& mask, int64_t length, int64_t step_tokens) {
  const int64_t all = ceil_div(length, kPageTokens);
  // A window need not start on a page's border.
  return mask.kind == MaskKind::causal ? all : std::min(all, ceil_div(mask.span - 1 + step_tokens, kPageTokens) + 1);
}

}  // namespace nibble
