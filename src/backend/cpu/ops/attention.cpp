#include "backend/cpu/ops/attention.h"

#include <limits>

#include "backend/cpu/ops/rope.h"
#include "backend/formulas.h"

namespace nibble::cpu {
namespace {

// The queries that share each read of a block of keys and values.
constexpr int kTaskQueries = 96;
// With few tasks, each one's context is cut into parts of at least this many positions, to occupy every thread.
constexpr int kMinSplitTokens = 256;

void apply_gate(const AttentionMath& math, const float* projected, int head, float* output) {
  const float* gates = projected + gate_column(math, head, 0);
  if (math.gate == OutputGate::per_head) {
    const float factor = gate_factor(math, *gates);
    for (int dim = 0; dim < math.head_dim; ++dim) output[dim] *= factor;
  } else {
    for (int dim = 0; dim < math.head_dim; ++dim) output[dim] *= gate_factor(math, gates[dim]);
  }
}

int group_size(const AttentionMath& math) { return math.q_heads / math.kv_heads; }
int task_tokens(const AttentionMath& math) { return std::max(1, kTaskQueries / group_size(math)); }

}  // namespace

Attention::Attention(const Context& context) : context_(context), query_scratch_(context.pool.size()) {}

int64_t Attention::scratch_bytes(const WorkShape& work) {
  constexpr int64_t kAssumedThreads = 64;
  return kAssumedThreads * 2 * std::max(kTaskQueries, work.q_heads) *
         std::max(work.head_dim, work.latent.cached_dim()) * int64_t{sizeof(float)};
}

void Attention::run(const AttentionOp& op, const Step& step) {
  step_ = &step;
  context_.for_each_row(step, op.math.projected_width(),
                        [&](const StepSequence& sequence, int token) { prepare_row(op, sequence, token); });
  if (op.math.q_heads != 0) attend_in_place(op, step, context_.row(op.output, 0), context_.stride(op.output));
}

void Attention::attend_in_place(const AttentionOp& op, const Step& step, float* rows, int64_t stride) {
  step_ = &step;
  rows_ = rows;
  stride_ = stride;
  list_tasks(op, step);
  // Whole tasks use their thread's partial, and parts each have their own.
  const int parts = count_parts();
  const int64_t tasks = std::ssize(tasks_);
  const int64_t queries = round_up(int64_t{task_tokens(op.math)} * group_size(op.math), 4);
  const auto bytes =
      static_cast<int64_t>(queries * (sizeof(QueryState) + CpuCache(context_, op.cache).padded_dim * sizeof(float)));
  partials_.resize(parts == 1 ? context_.pool.size() : tasks * parts);
  auto* memory = partial_memory_.fit<std::byte>(std::ssize(partials_) * bytes);
  for (Partial& partial : partials_) {
    partial = {reinterpret_cast<QueryState*>(memory), reinterpret_cast<float*>(memory + queries * sizeof(QueryState))};
    memory += bytes;
  }
  context_.pool.for_each(tasks * parts, [&](int64_t index, int thread) {
    const Task& task = tasks_[index / parts];
    const Partial& partial = partials_[parts == 1 ? thread : index];
    attend(op, task, static_cast<int>(index % parts), parts, partial, query_scratch_[thread]);
    if (parts == 1) finish(op, task, {&partial, 1});
  });
  if (parts == 1) return;
  context_.pool.for_each(tasks, [&](int64_t index, int) {
    finish(op, tasks_[index], std::span(partials_).subspan(index * parts, parts));
  });
}

void Attention::list_tasks(const AttentionOp& op, const Step& step) {
  tasks_.clear();
  const int tokens = task_tokens(op.math);
  for (int head = 0; head < op.math.kv_heads; ++head) {
    for (const StepSequence& sequence : step.sequences) {
      for (int first = 0; first < sequence.rows; first += tokens) {
        tasks_.push_back({&sequence, first, std::min(tokens, sequence.rows - first), head});
      }
    }
  }
}

int Attention::count_parts() const {
  // Parts round differently from the whole, and the plain path must not depend on the batch.
  if (context_.precision == Precision::float32 || tasks_.empty() || context_.pool.size() == 1) return 1;
  int longest = 0;
  for (const Task& task : tasks_) longest = std::max(longest, task.sequence->first_position + task.first_token);
  const auto wanted = static_cast<int>(ceil_div(int64_t{2} * context_.pool.size(), std::ssize(tasks_)));
  return std::max(1, std::min(wanted, longest / kMinSplitTokens));
}

// Writes the row's keys and values to the cache, and its queries to the output, where its results will replace them.
void Attention::prepare_row(const AttentionOp& op, const StepSequence& sequence, int token) const {
  const AttentionMath& math = op.math;
  const CpuCache cache(context_, op.cache);
  const int64_t dims = math.head_dim;
  const int position = sequence.first_position + token;
  const RopeAngles angles(math.rotary, context_.values(op.frequencies), position,
                          step_->place_of(sequence.first_row + token));
  const auto place = [&](const std::optional<Norm>& norm, const float* head, float factor, float* placed) {
    if (math.norm_after_rotary) {
      std::copy_n(head, dims, placed);
      angles.apply(placed);
      context_.normalize(norm, placed, dims, factor, placed);
    } else {
      context_.normalize(norm, head, dims, factor, placed);
      angles.apply(placed);
    }
  };

  const float* projected = context_.row(op.projected, sequence.first_row + token);
  float* queries = context_.row(op.output, sequence.first_row + token);
  const float factor = math.score_scale * query_temperature(math, position) * cache.spec.key_scale;
  for (int head = 0; head < math.q_heads; ++head) {
    place(op.q_norm, projected + int64_t{head} * math.q_stride(), factor, queries + head * dims);
  }
  if (math.kv_source == KvSource::other_layer) return;

  const float* keys = projected + math.q_width();
  HeadValues key{};
  HeadValues value{};
  for (int head = 0; head < math.kv_heads; ++head) {
    place(op.k_norm, keys + head * dims, 1, key.data());
    context_.normalize(op.v_norm, keys + math.v_width() + head * dims, dims, 1, value.data());
    cache.write(cache.head(*step_, sequence, head), position, key.data(), value.data());
  }
}

void Attention::attend(const AttentionOp& op, const Task& task, int part, int parts, const Partial& partial,
                       Memory& scratch) const {
  const AttentionMath& math = op.math;
  const CpuCache cache(context_, op.cache);
  const int group = group_size(math);
  const int64_t group_width = int64_t{group} * math.head_dim;
  const int position = task.sequence->first_position + task.first_token;
  const int origin = math.mask.first_visible(position) / kAttentionBlock * kAttentionBlock;
  const auto last_visible = [&](int token) {
    const int ahead =
        math.sees_whole_images ? step_->place_of(task.sequence->first_row + task.first_token + token).ahead : 0;
    return math.mask.last_visible(position + token + ahead, task.sequence->first_position + task.sequence->rows);
  };
  const auto length =
      static_cast<int>(round_up(ceil_div(last_visible(task.tokens - 1) + 1 - origin, parts), kAttentionBlock));
  const int start = origin + part * length;

  auto* queries = scratch.fit<float>(task.tokens * group_width);
  for (int token = 0; token < task.tokens; ++token) {
    const float* row = rows_ + (task.sequence->first_row + task.first_token + token) * stride_;
    std::copy_n(row + task.kv_head * group_width, group_width, queries + token * group_width);
    const QueryState state = {.first = std::max(start, math.mask.first_visible(position + token)),
                              .last = std::min(start + length - 1, last_visible(token)),
                              .largest = std::numeric_limits<float>::lowest(),
                              .total = 0};
    std::fill_n(partial.states + int64_t{token} * group, group, state);
  }
  const int count = task.tokens * group;
  std::fill_n(partial.sums, count * cache.padded_dim, 0.0F);
  HeadPages pages = cache.head(*step_, *task.sequence, task.kv_head);
  pages.score_cap = math.score_cap;
  context_.kernels.attend(pages, queries, count, partial.states, partial.sums);
}

void Attention::finish(const AttentionOp& op, const Task& task, std::span<const Partial> partials) const {
  const AttentionMath& math = op.math;
  const CpuCache cache(context_, op.cache);
  const int group = group_size(math);
  const float* sinks = context_.values(op.sinks);
  for (int query = 0; query < task.tokens * group; ++query) {
    const int row = task.sequence->first_row + task.first_token + query / group;
    const int head = task.kv_head * group + query % group;
    float largest = sinks == nullptr ? std::numeric_limits<float>::lowest() : sinks[head];
    for (const Partial& partial : partials) largest = std::max(largest, partial.states[query].largest);
    const auto weight = [&](float score) { return score == largest ? 1 : std::exp(score - largest); };
    float total = sinks == nullptr ? 0 : weight(sinks[head]);
    for (const Partial& partial : partials) {
      total += partial.states[query].total * weight(partial.states[query].largest);
    }

    float* output = rows_ + row * stride_ + int64_t{head} * math.head_dim;
    std::fill_n(output, math.head_dim, 0.0F);
    for (const Partial& partial : partials) {
      const float factor = weight(partial.states[query].largest) * cache.spec.value_scale / total;
      const float* sums = partial.sums + int64_t{query} * cache.padded_dim;
      for (int dim = 0; dim < math.head_dim; ++dim) output[dim] += sums[dim] * factor;
    }
    if (math.gate != OutputGate::none) apply_gate(math, context_.row(op.projected, row), head, output);
  }
}

}  // namespace nibble::cpu
