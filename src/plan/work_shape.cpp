#include "plan/work_shape.h"

#include <algorithm>

#include "quant/encoding_choice.h"

namespace nibble {
namespace {

template <class Value>
void raise(Value& most, int64_t value) {
  most = static_cast<Value>(std::max<int64_t>(most, value));
}

void add_product(WorkShape& work, const Encodings& encodings, std::initializer_list<MatrixId> siblings) {
  int64_t rows = 0;
  int64_t weights = 0;
  for (const MatrixId id : siblings) {
    if (id == kAbsent) continue;
    const Encoding& encoding = encodings[id].front();
    rows += encoding.rows;
    weights += encoding.rows * encoding.cols;
  }
  raise(work.product_rows, rows);
  raise(work.product_weights, weights);
}

void add_layer(WorkShape& work, const Encodings& encodings, const LayerSpec& layer, const AttentionMath& math) {
  add_product(work, encodings, {layer.attention.q, layer.attention.k, layer.attention.v, layer.attention.gate});
  add_product(work, encodings, {layer.attention.output});
  raise(work.q_heads, math.q_heads);
  raise(work.q_width, math.q_width());
  raise(work.kv_width, int64_t{math.kv_heads} * math.head_dim);
  raise(work.head_dim, math.head_dim);
  if (layer.mlp) {
    add_product(work, encodings, {layer.mlp->gate, layer.mlp->up});
    add_product(work, encodings, {layer.mlp->down});
  }
  if (layer.moe) {
    add_product(work, encodings, {layer.moe->router});
    raise(work.experts, layer.moe->math.experts);
    raise(work.top_k, layer.moe->math.top_k);
    for (const Encoding& down : encodings[layer.moe->experts.down]) raise(work.expert_width, down.cols);
    // A rotation of the output can make these wider than the down projection's input.
    for (const MatrixId id : {layer.moe->experts.gate, layer.moe->experts.up}) {
      for (const Encoding& encoding : encodings[id]) raise(work.expert_width, encoding.rows);
    }
  }
  if (layer.layer_input) {
    add_product(work, encodings, {layer.layer_input->gate});
    add_product(work, encodings, {layer.layer_input->projection});
  }
}

}  // namespace

std::array<BufferShape, kBufferRoles> buffer_shapes(const DecoderSpec& spec, const RankShard& shard) {
  std::array<BufferShape, kBufferRoles> shapes{};
  const auto need = [&](BufferRole role, int64_t width, bool float32) {
    BufferShape& shape = shapes[static_cast<size_t>(role)];
    raise(shape.width, width);
    shape.float32 = float32;
  };
  need(BufferRole::stream, spec.hidden, true);
  need(BufferRole::branch, spec.hidden, true);
  for (size_t n = 0; n < spec.layers.size(); ++n) {
    const LayerSpec& layer = spec.layers[n];
    need(BufferRole::projected, shard.attention[n].math.projected_width(), false);
    need(BufferRole::attended, shard.attention[n].math.q_width(), false);
    if (layer.mlp) need(BufferRole::hidden, shard.matrices[layer.mlp->down].cols.count, false);
    if (layer.moe) need(BufferRole::router, layer.moe->math.experts, true);
    if (layer.mlp_output_norm) need(BufferRole::merged, spec.hidden, true);
  }
  if (spec.layer_inputs) {
    need(BufferRole::layer_inputs, spec.matrices[spec.layer_inputs->table].cols, true);
    need(BufferRole::layer_work, spec.matrices[spec.layer_inputs->table].cols, true);
  }
  return shapes;
}

Encodings planned_encodings(const LoadPlan& plan, int rank, int column_multiple) {
  Encodings encodings(plan.spec->matrices.size());
  for (size_t id = 0; id < encodings.size(); ++id) {
    const MatrixShard& shard = plan.shards[rank].matrices[id];
    for (int64_t copy = shard.copies.first; copy < shard.copies.end(); ++copy) {
      encodings[id].push_back(planned_encoding(shard.cut(plan.binding->matrices[id][copy]), column_multiple));
    }
  }
  return encodings;
}

WorkShape model_work(const LoadPlan& plan, int rank, const Encodings& encodings) {
  const DecoderSpec& spec = *plan.spec;
  WorkShape work{.vocab = static_cast<int>(encodings[spec.head].front().rows), .hidden = spec.hidden};
  for (size_t id = 0; id < encodings.size(); ++id) {
    for (const Encoding& encoding : encodings[id]) raise(work.product_cols, encoding.cols);
    work.transforms = work.transforms || std::ranges::any_of(plan.binding->matrices[id], &QuantMatrix::has_transforms);
  }
  if (spec.layer_inputs) add_product(work, encodings, {spec.layer_inputs->projection});
  for (size_t n = 0; n < spec.layers.size(); ++n) {
    add_layer(work, encodings, spec.layers[n], plan.shards[rank].attention[n].math);
  }
  return work;
}

}  // namespace nibble
