#include "plan/sharding.h"

#include <algorithm>

#include "base/error.h"

namespace nibble {
namespace {

struct Heads {
  Range q;
  Range kv;
};

// A rank takes whole KV heads with all their query heads, or else some query heads of one KV head.
Heads split_heads(const AttentionMath& math, int ranks, int rank) {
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
  Splitter(const DecoderSpec& spec, int ranks, int rank) : spec_(spec), ranks_(ranks), rank_(rank) {
    for (const MatrixSpec& matrix : spec.matrices) {
      shard_.matrices.push_back({{0, matrix.rows}, {0, matrix.cols}, {0, matrix.copies}});
    }
  }

  RankShard split(bool expert_parallel) {
    const Range tokens = even_part(spec_.vocab, ranks_, rank_);
    take_rows(spec_.embedding, tokens);
    take_rows(spec_.head, tokens);
    if (spec_.layer_inputs) take_rows(spec_.layer_inputs->table, tokens);
    for (size_t n = 0; n < spec_.layers.size(); ++n) {
      const LayerSpec& layer = spec_.layers[n];
      split_attention(layer.attention);
      // The longer parts go round, so that no rank gathers them all.
      const int part = static_cast<int>((rank_ + n) % ranks_);
      if (layer.mlp) split_mlp(*layer.mlp, part);
      if (layer.moe && expert_parallel) {
        const MlpSpec& experts = layer.moe->experts;
        for (const MatrixId id : {experts.gate, experts.up, experts.down}) {
          shard_.matrices[id].copies = even_part(layer.moe->math.experts, ranks_, part);
        }
      } else if (layer.moe) {
        split_mlp(layer.moe->experts, part);
      }
    }
    return std::move(shard_);
  }

 private:
  void take_rows(MatrixId id, Range rows) {
    if (id != kAbsent) shard_.matrices[id].rows = rows;
  }

  void split_attention(const AttentionSpec& attention) {
    AttentionMath math = attention.math;
    const Heads heads = split_heads(math, ranks_, rank_);
    take_rows(attention.q, heads.q.times(math.head_dim));
    take_rows(attention.k, heads.kv.times(math.head_dim));
    take_rows(attention.v, heads.kv.times(math.head_dim));
    take_rows(attention.gate, heads.q.times(math.gate == OutputGate::per_head ? 1 : math.head_dim));
    shard_.matrices[attention.output].cols = heads.q.times(math.head_dim);
    math.q_heads = static_cast<int>(heads.q.count);
    math.kv_heads = static_cast<int>(heads.kv.count);
    shard_.attention.push_back({math, heads.q});
  }

  void split_mlp(const MlpSpec& mlp, int part) {
    const Range width = split_width(spec_.matrices[mlp.down].cols, ranks_, part);
    take_rows(mlp.gate, width);
    take_rows(mlp.up, width);
    shard_.matrices[mlp.down].cols = width;
  }

  const DecoderSpec& spec_;
  int ranks_;
  int rank_;
  RankShard shard_;
};

}  // namespace

QuantMatrix MatrixShard::cut(const QuantMatrix& whole) const {
  QuantMatrix part = whole.slice_rows(rows).slice_cols(cols);
  if (cols.first != 0) part.bias = {};
  return part;
}

std::vector<RankShard> split_model(const DecoderSpec& spec, int ranks, bool expert_parallel) {
  int64_t most = spec.vocab;
  for (const LayerSpec& layer : spec.layers) {
    most = std::min<int64_t>(most, layer.attention.math.q_heads);
    if (layer.mlp) most = std::min(most, spec.matrices[layer.mlp->down].cols);
    if (layer.moe) most = std::min(most, spec.matrices[layer.moe->experts.down].cols);
  }
  if (ranks > most) {
    fail(
        "--tensor-parallel-size is {}, but each rank needs at least one of a layer's query heads. This model allows at "
        "most {}",
        ranks, most);
  }
  std::vector<RankShard> shards;
  shards.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) shards.push_back(Splitter(spec, ranks, rank).split(expert_parallel));
  return shards;
}

}  // namespace nibble
