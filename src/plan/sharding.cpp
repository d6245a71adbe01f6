#include "plan/sharding.h"

#include <algorithm>

#include "base/error.h"

namespace nibble {
namespace {

// Any cut is right. One on a coarse border lets the kernels keep the stored groups and pad less.
Range split_width(int64_t width, int ranks, int part) {
  constexpr int64_t kCoarsest = 128;
  constexpr int64_t kFinestWorthBalancing = 32;
  constexpr double kTolerableExcess = 1.08;
  int64_t unit = kCoarsest;
  const auto too_coarse = [&] {
    const auto largest = static_cast<double>(ceil_div(ceil_div(width, unit), ranks) * unit);
    return width / unit < ranks ||
           (unit > kFinestWorthBalancing && largest > kTolerableExcess * static_cast<double>(width) / ranks);
  };
  while (unit > 1 && too_coarse()) unit /= 2;
  const Range cut = even_part(ceil_div(width, unit), ranks, part).times(unit);
  return {cut.first, std::min(cut.end(), width) - cut.first};
}

class Splitter {
 public:
  Splitter(const ModelSpec& spec, int ranks, int rank, bool expert_parallel)
      : spec_(spec), ranks_(ranks), rank_(rank), expert_parallel_(expert_parallel) {
    for (const MatrixSpec& matrix : spec.matrices) {
      shard_.push_back({{0, matrix.rows}, {0, matrix.cols}, {0, matrix.copies}});
    }
  }

  RankShard split(const StackSpec& stack) {
    take_tokens(stack.embedding);
    if (!stack.pooler) take_tokens(stack.head);
    if (stack.layer_inputs) take_tokens(stack.layer_inputs->table);
    for (size_t n = 0; n < stack.layers.size(); ++n) {
      // The longer parts go round, so that no rank gathers them all.
      part_ = static_cast<int>((rank_ + n) % ranks_);
      for (const BlockSpec& block : stack.layers[n]) std::visit([&](const auto& body) { split(body); }, block.body);
    }
    return std::move(shard_);
  }

 private:
  void take_rows(MatrixId id, Range rows) {
    if (id != kAbsent) shard_[id].rows = rows;
  }

  void take_tokens(MatrixId id) {
    if (id != kAbsent) take_rows(id, even_part(spec_.matrices[id].rows, ranks_, rank_));
  }

  void split(const AttentionSpec& attention) {
    const AttentionMath& math = attention.math;
    const HeadShard heads = split_heads(math.q_heads, math.kv_heads, ranks_, rank_);
    take_rows(attention.q, heads.q.times(math.q_stride()));
    take_rows(attention.k, heads.kv.times(math.head_dim));
    take_rows(attention.v, heads.kv.times(math.head_dim));
    take_rows(attention.gate, heads.q.times(math.gate == OutputGate::per_head ? 1 : math.head_dim));
    shard_[attention.output].cols = heads.q.times(math.head_dim);
  }

  // Every rank computes the latents, and caches them whole.
  void split(const LatentAttentionSpec& attention) {
    const LatentMath& math = attention.math;
    const Range heads = even_part(math.heads, ranks_, rank_);
    take_rows(attention.q, heads.times(math.query_dim()));
    take_rows(attention.kv_up, heads.times(math.free_dim + math.value_dim));
    shard_[attention.output].cols = heads.times(math.value_dim);
  }

  void split(const RecurrentSpec& spec) {
    shard_[spec.output].cols = split_recurrent(spec, ranks_, rank_).heads.q.times(spec.math.value_dim);
  }

  void split(const MlpSpec& mlp) {
    const Range width = split_width(spec_.matrices[mlp.down].cols, ranks_, part_);
    take_rows(mlp.gate, width);
    take_rows(mlp.up, width);
    shard_[mlp.down].cols = width;
  }

  void split(const MoeSpec& moe) {
    if (moe.shared) split(*moe.shared);
    if (!expert_parallel_) return split(moe.experts);
    for (const MatrixId id : {moe.experts.gate, moe.experts.up, moe.experts.down}) {
      if (id != kAbsent) shard_[id].copies = even_part(moe.math.experts, ranks_, part_);
    }
  }

  // Every rank holds these small matrices whole.
  void split(const LayerInputSpec& /*input*/) {}

  const ModelSpec& spec_;
  int ranks_;
  int rank_;
  bool expert_parallel_;
  int part_ = 0;
  RankShard shard_;
};

void append(std::vector<RowsShard>& runs, MatrixId matrix, int64_t first, Range rows) {
  rows.first += first;
  if (!runs.empty() && runs.back().matrix == matrix && runs.back().rows.end() == rows.first) {
    runs.back().rows.count += rows.count;
  } else {
    runs.push_back({matrix, rows});
  }
}

void split_by_key_head(const RecurrentSpec& spec, RecurrentShard& shard) {
  const RecurrentMath& math = spec.math;
  const int64_t ratio = math.ratio();
  const int64_t key_rows = int64_t{2} * math.key_dim;
  const int64_t value_rows = ratio * math.value_dim;
  for (int64_t head = shard.heads.kv.first; head < shard.heads.kv.end(); ++head) {
    const Range own{shard.heads.q.first % ratio, shard.math.ratio()};
    const int64_t first = head * (key_rows + 2 * value_rows);
    append(shard.projected, spec.q.matrix, first, {0, key_rows});
    for (const int64_t half : {0, 1}) {
      append(shard.projected, spec.q.matrix, first + key_rows + half * value_rows, own.times(math.value_dim));
      append(shard.gates, spec.b.matrix, (2 * head + half) * ratio, own);
    }
  }
}

}  // namespace

RecurrentShard split_recurrent(const RecurrentSpec& spec, int ranks, int rank) {
  const RecurrentMath& math = spec.math;
  RecurrentShard shard{split_heads(math.value_heads, math.key_heads, ranks, rank), math};
  shard.math.key_heads = static_cast<int>(shard.heads.kv.count);
  shard.math.value_heads = static_cast<int>(shard.heads.q.count);
  const Range keys = shard.heads.kv.times(math.key_dim);
  const Range values = shard.heads.q.times(math.value_dim);
  const int64_t k_first = math.delta() ? math.key_width() : math.value_width();
  const int64_t last_first = k_first + math.key_width();
  shard.channels = {{keys.first + (math.delta() ? 0 : last_first), keys.count},
                    {keys.first + k_first, keys.count},
                    {values.first + (math.delta() ? last_first : 0), values.count}};
  if (math.by_key_head) {
    split_by_key_head(spec, shard);
    return shard;
  }
  for (const RowsSpec& part : {spec.q, spec.k}) append(shard.projected, part.matrix, part.first, keys);
  for (const RowsSpec& part : {spec.v, spec.z}) append(shard.projected, part.matrix, part.first, values);
  if (math.delta()) append(shard.gates, spec.b.matrix, spec.b.first, shard.heads.q);
  append(shard.gates, spec.a.matrix, spec.a.first, shard.heads.q);
  return shard;
}

HeadShard split_heads(int q_heads, int kv_heads, int ranks, int rank) {
  const int per_kv = q_heads / kv_heads;
  if (ranks <= kv_heads) {
    const Range kv = even_part(kv_heads, ranks, rank);
    return {kv.times(per_kv), kv};
  }
  int kv_head = 0;
  while (!even_part(ranks, kv_heads, kv_head).holds(rank)) ++kv_head;
  const Range team = even_part(ranks, kv_heads, kv_head);
  const Range q = even_part(per_kv, team.count, rank - team.first);
  return {{int64_t{kv_head} * per_kv + q.first, q.count}, {kv_head, 1}, static_cast<int>(team.count)};
}

QuantMatrix cut_matrix(const QuantMatrix& whole, Range rows, Range cols) {
  QuantMatrix part = whole.slice_rows(rows).slice_cols(cols);
  if (cols.first != 0) part.bias = {};
  return part;
}

std::vector<RankShard> split_model(const ModelSpec& spec, int ranks, bool expert_parallel) {
  int64_t most = spec.vocab;
  const auto narrow_to = [&](const MlpSpec& mlp) { most = std::min(most, spec.matrices[mlp.down].cols); };
  for (const AttentionSpec* attention : spec.decoder.bodies<AttentionSpec>()) {
    most = std::min<int64_t>(most, attention->math.q_heads);
  }
  for (const LatentAttentionSpec* attention : spec.decoder.bodies<LatentAttentionSpec>()) {
    most = std::min<int64_t>(most, attention->math.heads);
  }
  for (const RecurrentSpec* layer : spec.decoder.bodies<RecurrentSpec>()) {
    most = std::min<int64_t>(most, layer->math.value_heads);
  }
  for (const MlpSpec* mlp : spec.decoder.bodies<MlpSpec>()) narrow_to(*mlp);
  for (const MoeSpec* moe : spec.decoder.bodies<MoeSpec>()) {
    narrow_to(moe->experts);
    narrow_to(moe->shared.value_or(moe->experts));
  }
  if (ranks > most) {
    fail(
        "--tensor-parallel-size is {}, but each rank needs at least one of a layer's query heads. This model allows at "
        "most {}",
        ranks, most);
  }
  std::vector<RankShard> shards;
  shards.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    shards.push_back(Splitter(spec, ranks, rank, expert_parallel).split(spec.decoder));
  }
  return shards;
}

}  // namespace nibble
