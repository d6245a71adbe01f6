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
    const Range tokens = even_part(spec_.vocab, ranks_, rank_);
    take_rows(stack.embedding, tokens);
    take_rows(stack.head, tokens);
    if (stack.layer_inputs) take_rows(stack.layer_inputs->table, tokens);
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

  void split(const AttentionSpec& attention) {
    const AttentionMath& math = attention.math;
    const HeadShard heads = split_heads(math, ranks_, rank_);
    take_rows(attention.q, heads.q.times(math.head_dim));
    take_rows(attention.k, heads.kv.times(math.head_dim));
    take_rows(attention.v, heads.kv.times(math.head_dim));
    take_rows(attention.gate, heads.q.times(math.gate == OutputGate::per_head ? 1 : math.head_dim));
    shard_[attention.output].cols = heads.q.times(math.head_dim);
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
      shard_[id].copies = even_part(moe.math.experts, ranks_, part_);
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

}  // namespace

HeadShard split_heads(const AttentionMath& math, int ranks, int rank) {
  const int per_kv = math.q_heads / math.kv_heads;
  if (ranks <= math.kv_heads) {
    const Range kv = even_part(math.kv_heads, ranks, rank);
    return {kv.times(per_kv), kv};
  }
  int kv_head = 0;
  while (!even_part(ranks, math.kv_heads, kv_head).holds(rank)) ++kv_head;
  const Range team = even_part(ranks, math.kv_heads, kv_head);
  const Range q = even_part(per_kv, team.count, rank - team.first);
  return {{int64_t{kv_head} * per_kv + q.first, q.count}, {kv_head, 1}};
}

QuantMatrix MatrixShard::cut(const QuantMatrix& whole) const {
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
