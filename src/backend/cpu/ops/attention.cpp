#include "backend/cpu/ops/attention.h"

#include <array>
#include <limits>

#include "backend/formulas.h"

namespace nibble::cpu {
namespace {

// The queries that share each read of a block of keys and values.
constexpr int kTaskQueries = 96;
// With few tasks, each one's context is cut into parts of at least this many positions, to occupy every thread.
constexpr int kMinSplitTokens = 256;

using HeadValues = std::array<float, kMaxHeadDim>;

CacheType cache_type(const KvCache& cache, Precision precision) {
  if (cache.fp8) return CacheType::fp8;
  return precision == Precision::fast ? CacheType::bf16 : CacheType::f32;
}

// Rounds to the nearest, ties to even, and saturates.
uint8_t float_to_e4m3(float value) {
  const auto sign = static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 24 & 0x80);
  const float size = std::min(448.0F, std::fabs(value));
  // Adding 2^14 leaves a whole number of the smallest steps in the low bits.
  if (size < 0x1p-6F) return sign | static_cast<uint8_t>(std::bit_cast<uint32_t>(size + 0x1p14F));
  const uint32_t bits = std::bit_cast<uint32_t>(size) - (120U << 23);
  return sign | static_cast<uint8_t>((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20);
}

template <class T>
void put_in_slot(const T* key, const T* value, int padded_dim, int slot, std::byte* page) {
  auto* keys = reinterpret_cast<T*>(page);
  for (int dim = 0; dim < padded_dim; ++dim) keys[dim * kPageTokens + slot] = key[dim];
  std::copy_n(value, padded_dim, keys + int64_t{kPageTokens + slot} * padded_dim);
}

void write_slot(const Kernels& kernels, const CpuCache& cache, const HeadValues& key, const HeadValues& value, int slot,
                std::byte* page) {
  const int dims = cache.padded_dim;
  if (cache.type == CacheType::f32) return put_in_slot(key.data(), value.data(), dims, slot, page);
  if (cache.type == CacheType::bf16) {
    std::array<uint16_t, size_t{2} * kMaxHeadDim> halves;
    kernels.narrow_to_bf16(key.data(), reinterpret_cast<std::byte*>(halves.data()), dims);
    kernels.narrow_to_bf16(value.data(), reinterpret_cast<std::byte*>(&halves[dims]), dims);
    return put_in_slot(halves.data(), &halves[dims], dims, slot, page);
  }
  std::array<uint8_t, size_t{2} * kMaxHeadDim> bytes;
  for (int dim = 0; dim < dims; ++dim) {
    bytes[dim] = float_to_e4m3(key[dim] / cache.spec.key_scale);
    bytes[dims + dim] = float_to_e4m3(value[dim] / cache.spec.value_scale);
  }
  put_in_slot(bytes.data(), &bytes[dims], dims, slot, page);
}

// The RoPE angles of one position, which all its heads share.
class RopeAngles {
 public:
  RopeAngles(const Rotary& rotary, const float* frequencies, int position) : rotary_(rotary) {
    for (int pair = 0; pair < rotary.pairs; ++pair) {
      const float angle = static_cast<float>(position) * frequencies[pair];
      cosines_[pair] = std::cos(angle) * rotary.amplitude;
      sines_[pair] = std::sin(angle) * rotary.amplitude;
    }
  }

  void apply(float* head) const {
    if (rotary_.adjacent) {
      turn<2>(head, head + 1);
    } else {
      turn<1>(head, head + rotary_.partner_offset);
    }
  }

 private:
  template <int64_t Stride>
  void turn(float* firsts, float* seconds) const {
    for (int pair = 0; pair < rotary_.pairs; ++pair) {
      const float first = firsts[pair * Stride];
      const float second = seconds[pair * Stride];
      firsts[pair * Stride] = first * cosines_[pair] - second * sines_[pair];
      seconds[pair * Stride] = second * cosines_[pair] + first * sines_[pair];
    }
  }

  Rotary rotary_;
  std::array<float, kMaxHeadDim / 2> cosines_;
  std::array<float, kMaxHeadDim / 2> sines_;
};

void apply_gate(const AttentionMath& math, const float* projected, int head, float* output) {
  const float* gates = projected + gate_column(math, head, 0);
  if (math.gate == OutputGate::per_head) {
    const float factor = softplus(*gates);
    for (int dim = 0; dim < math.head_dim; ++dim) output[dim] *= factor;
  } else if (math.gate == OutputGate::per_element) {
    for (int dim = 0; dim < math.head_dim; ++dim) output[dim] *= softplus(gates[dim]);
  }
}

int group_size(const AttentionMath& math) { return math.q_heads / math.kv_heads; }
int task_tokens(const AttentionMath& math) { return std::max(1, kTaskQueries / group_size(math)); }

}  // namespace

CpuCache::CpuCache(const Context& context, CacheRef cache)
    : spec(context.storage->program.caches[cache]),
      type(cache_type(spec, context.precision)),
      padded_dim(static_cast<int>(round_up(spec.head_dim, kHeadDimMultiple))),
      head_bytes(page_bytes(spec, context.precision) / spec.kv_heads),
      page_stride(context.storage->pool_shape.slot_bytes),
      data(context.storage->pool + context.storage->pool_shape.offset_of(spec)) {}

HeadPages CpuCache::head(const Step& step, const StepSequence& sequence, int kv_head) const {
  const PageTable& table = step.tables[sequence.first_table + spec.group + kv_head / spec.part_heads()];
  return {.data = data + kv_head % spec.part_heads() * head_bytes,
          .page_bytes = page_stride,
          .pages = &step.pages[table.start],
          .first_page = table.first_page,
          .type = type,
          .dim = spec.head_dim,
          .padded_dim = padded_dim};
}

int64_t CpuCache::page_bytes(const KvCache& cache, Precision precision) {
  constexpr std::array kElementBytes = {4, 2, 1};
  return 2 * round_up(cache.head_dim, kHeadDimMultiple) * kPageTokens * cache.kv_heads *
         kElementBytes[static_cast<size_t>(cache_type(cache, precision))];
}

Attention::Attention(const Context& context) : context_(context), query_scratch_(context.pool.size()) {}

int64_t Attention::scratch_bytes(const WorkShape& work) {
  constexpr int64_t kAssumedThreads = 64;
  return kAssumedThreads * 2 * std::max(kTaskQueries, work.q_heads) * work.head_dim * int64_t{sizeof(float)};
}

void Attention::run(const AttentionOp& op, const Step& step) {
  step_ = &step;
  list_tasks(op, step);
  context_.for_each(std::ssize(row_sequences_), op.math.projected_width(), [&](int64_t row, int) {
    const StepSequence& sequence = *row_sequences_[row];
    prepare_row(op, sequence, static_cast<int>(row) - sequence.first_row);
  });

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
  row_sequences_.resize(step.tokens.size());
  for (const StepSequence& sequence : step.sequences) {
    std::fill_n(row_sequences_.begin() + sequence.first_row, sequence.rows, &sequence);
  }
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
  const RopeAngles angles(math.rotary, context_.values(op.frequencies), position);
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
    place(op.q_norm, projected + head * dims, factor, queries + head * dims);
  }
  if (math.kv_source == KvSource::other_layer) return;

  const float* keys = projected + math.q_width();
  HeadValues key{};
  HeadValues value{};
  for (int head = 0; head < math.kv_heads; ++head) {
    place(op.k_norm, keys + head * dims, 1, key.data());
    context_.normalize(op.v_norm, keys + math.v_width() + head * dims, dims, 1, value.data());
    const HeadPages pages = cache.head(*step_, sequence, head);
    write_slot(context_.kernels, cache, key, value, position % kPageTokens,
               pages.data + pages.pages[position / kPageTokens - pages.first_page] * pages.page_bytes);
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
  const auto length = static_cast<int>(round_up(ceil_div(position + task.tokens - origin, parts), kAttentionBlock));
  const int start = origin + part * length;

  auto* queries = scratch.fit<float>(task.tokens * group_width);
  for (int token = 0; token < task.tokens; ++token) {
    const float* row = context_.row(op.output, task.sequence->first_row + task.first_token + token);
    std::copy_n(row + task.kv_head * group_width, group_width, queries + token * group_width);
    const QueryState state = {.first = std::max(start, math.mask.first_visible(position + token)),
                              .last = std::min(start + length - 1, position + token),
                              .largest = std::numeric_limits<float>::lowest(),
                              .total = 0};
    std::fill_n(partial.states + int64_t{token} * group, group, state);
  }
  const int count = task.tokens * group;
  std::fill_n(partial.sums, count * cache.padded_dim, 0.0F);
  context_.kernels.attend(cache.head(*step_, *task.sequence, task.kv_head), queries, count, partial.states,
                          partial.sums);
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

    float* output = context_.row(op.output, row) + int64_t{head} * math.head_dim;
    std::fill_n(output, math.head_dim, 0.0F);
    for (const Partial& partial : partials) {
      const float factor = weight(partial.states[query].largest) * cache.spec.value_scale / total;
      const float* sums = partial.sums + int64_t{query} * cache.padded_dim;
      for (int dim = 0; dim < math.head_dim; ++dim) output[dim] += sums[dim] * factor;
    }
    apply_gate(math, context_.row(op.projected, row), head, output);
  }
}

}  // namespace nibble::cpu
