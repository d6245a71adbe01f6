#include "engine/decoder.h"

#include <cmath>
#include <numbers>

#include "base/numbers.h"

namespace nibble {

using enum BufferRole;

Decoder::Decoder(const LoadPlan& plan, const MemoryPlan& memory, int rank, Precision precision, Backend& backend,
                 ThreadPool& pool)
    : spec_(*plan.spec),
      shard_(plan.shards[rank]),
      split_(plan.options.ranks > 1),
      context_(memory.limits.context),
      backend_(backend),
      weights_(plan, rank, backend, pool) {
  WorkShape work = model_work(plan, rank, weights_.encodings());
  work.limits = memory.limits;
  backend.reserve(work);
  const auto shapes = buffer_shapes(spec_, shard_);
  for (size_t role = 0; role < kBufferRoles; ++role) {
    if (shapes[role].width != 0) buffers_[role] = backend.make_buffer(shapes[role]);
  }

  const bool rounds = spec_.trained_in_bf16 && precision == Precision::fast;
  add_embedding(spec_.embedding, rounds ? bf16_to_float(float_to_bf16(spec_.embedding_scale)) : spec_.embedding_scale,
                stream);
  if (spec_.layer_inputs) add_layer_inputs(*spec_.layer_inputs);
  std::vector<KvCache*> caches(spec_.layers.size());
  for (int n = 0; n < std::ssize(spec_.layers); ++n) {
    const LayerSpec& layer = spec_.layers[n];
    if (layer.attention.cache_layer == n) {
      const CacheShape shape = cache_shape(plan, memory, rank, n);
      caches[n] = backend.make_cache(shape, memory.groups[shape.group].pages, weights_.read_cache_scales(n));
    }
    add_attention(n, caches[layer.attention.cache_layer]);
    const float scalar = layer.scalar == kAbsent ? 1 : weights_.read_vector(layer.scalar).front();
    add_feed_forward(layer, layer.layer_input ? 1 : scalar);
    if (layer.layer_input) add_layer_input(n, scalar);
  }
  add_logits();
}

void Decoder::run(const Step& step) {
  backend_.run(step, [&] {
    for (const auto& op : ops_) op();
  });
}

const Vector* Decoder::load_vector(VectorId id) {
  return id == kAbsent ? nullptr : backend_.load_vector(weights_.read_vector(id));
}

Norm Decoder::load_norm(const NormSpec& norm) { return {load_vector(norm.weight), norm.epsilon}; }

std::optional<Norm> Decoder::load_norm(const std::optional<NormSpec>& norm) {
  return norm ? std::optional(load_norm(*norm)) : std::nullopt;
}

void Decoder::add_embedding(MatrixId table, float scale, BufferRole output) {
  const MatrixShard& shard = shard_.matrices[table];
  const EmbedOp op{.table = weights_.matrix(table),
                   .first_token = static_cast<int>(shard.rows.first),
                   .scale = scale,
                   .output = buffer(output)};
  ops_.emplace_back([this, op] { backend_.embed(op); });
  add_rank_sum(output, static_cast<int>(shard.cols.count));
}

void Decoder::add_layer_inputs(const LayerInputsSpec& inputs) {
  add_embedding(inputs.table, std::sqrt(static_cast<float>(inputs.width)), layer_inputs);
  add_product(stream, std::nullopt, {inputs.projection}, layer_work);
  const AddOp op{.input = buffer(layer_work),
                 .width = static_cast<int>(spec_.matrices[inputs.table].cols),
                 .norm = load_norm(inputs.norm),
                 .norm_width = inputs.width,
                 .output = buffer(layer_inputs),
                 .scale = 1 / std::numbers::sqrt2_v<float>};
  ops_.emplace_back([this, op] { backend_.add(op); });
}

void Decoder::add_attention(int layer, KvCache* cache) {
  const LayerSpec& spec = spec_.layers[layer];
  const AttentionSpec& attention = spec.attention;
  const AttentionShard& shard = shard_.attention[layer];
  add_product(stream, load_norm(spec.attention_norm), {attention.q, attention.k, attention.v, attention.gate},
              projected);

  AttentionOp op{.projected = buffer(projected),
                 .math = shard.math,
                 .q_norm = load_norm(attention.q_norm),
                 .k_norm = load_norm(attention.k_norm),
                 .v_norm = load_norm(attention.v_norm),
                 .cache = cache,
                 .output = buffer(attended)};
  if (const RopeTable& rope = attention.rope; !rope.frequencies.empty()) {
    op.frequencies = backend_.load_vector(rope.long_after != 0 && context_ > rope.long_after ? rope.long_frequencies
                                                                                             : rope.frequencies);
  }
  if (attention.sinks != kAbsent) {
    const std::vector<float> sinks = weights_.read_vector(attention.sinks);
    op.sinks = backend_.load_vector(std::span(sinks).subspan(shard.q_heads.first, shard.q_heads.count));
  }
  ops_.emplace_back([this, op] { backend_.attend(op); });
  add_closing_product(attended, attention.output, spec.attention_output_norm, 1);
}

void Decoder::add_feed_forward(const LayerSpec& layer, float scale) {
  const Norm norm = load_norm(layer.feed_forward_norm);
  if (layer.mlp) {
    const GatedOp op{.input = buffer(stream),
                     .norm = norm,
                     .gate = weights_.matrix(layer.mlp->gate),
                     .up = weights_.matrix(layer.mlp->up),
                     .activation = spec_.activation,
                     .output = buffer(hidden)};
    ops_.emplace_back([this, op] { backend_.gated(op); });
  }
  if (!layer.moe) return add_closing_product(hidden, layer.mlp->down, layer.feed_forward_output_norm, scale);

  const bool straight_to_stream = !split_ && !layer.mlp_output_norm && !layer.feed_forward_output_norm && scale == 1;
  add_experts(layer, norm, straight_to_stream ? stream : branch);
  if (straight_to_stream) {
    if (layer.mlp) add_product(hidden, std::nullopt, {layer.mlp->down}, stream, true);
  } else if (layer.mlp_output_norm) {
    add_rank_sum(branch, spec_.hidden);
    add_sum(branch, layer.moe->output_norm, merged, 1, false);
    add_product(hidden, std::nullopt, {layer.mlp->down}, branch);
    add_rank_sum(branch, spec_.hidden);
    add_sum(branch, layer.mlp_output_norm, merged);
    add_sum(merged, layer.feed_forward_output_norm, stream, scale);
  } else {
    if (layer.mlp) add_product(hidden, std::nullopt, {layer.mlp->down}, branch, true);
    add_rank_sum(branch, spec_.hidden);
    add_sum(branch, layer.feed_forward_output_norm, stream, scale);
  }
}

void Decoder::add_experts(const LayerSpec& layer, const Norm& norm, BufferRole output) {
  const MoeSpec& moe = *layer.moe;
  add_product(stream, load_norm(moe.router_norm).value_or(norm), {moe.router}, router);
  std::vector<Expert> experts(moe.math.experts);
  for (int expert = 0; expert < moe.math.experts; ++expert) {
    experts[expert] = {weights_.matrix(moe.experts.gate, expert), weights_.matrix(moe.experts.up, expert),
                       weights_.matrix(moe.experts.down, expert)};
  }
  const ExpertsOp op{.input = buffer(stream),
                     .norm = load_norm(moe.input_norm).value_or(norm),
                     .router_logits = buffer(router),
                     .router = moe.math,
                     .selection_bias = load_vector(moe.selection_bias),
                     .expert_factors = load_vector(moe.expert_factors),
                     .experts = backend_.group_experts(experts),
                     .activation = spec_.activation,
                     .output = buffer(output),
                     .accumulate = output == stream};
  ops_.emplace_back([this, op] { backend_.experts(op); });
}

// Every rank holds these small matrices whole.
void Decoder::add_layer_input(int layer, float scale) {
  const LayerInputSpec& input = *spec_.layers[layer].layer_input;
  const int width = spec_.layer_inputs->width;
  add_product(stream, std::nullopt, {input.gate}, layer_work);
  const ModulateOp op{.values = buffer(layer_work),
                      .width = width,
                      .activation = spec_.activation,
                      .factors = buffer(layer_inputs),
                      .first_factor = layer * width};
  ops_.emplace_back([this, op] { backend_.modulate(op); });
  add_product(layer_work, std::nullopt, {input.projection}, branch);
  add_sum(branch, input.norm, stream, scale);
}

void Decoder::add_logits() {
  const LogitsOp op{.input = buffer(stream),
                    .norm = load_norm(spec_.final_norm),
                    .head = weights_.matrix(spec_.head),
                    .cap = spec_.logit_cap};
  ops_.emplace_back([this, op] { backend_.logits(op); });
}

void Decoder::add_product(BufferRole input, const std::optional<Norm>& norm, std::initializer_list<MatrixId> ids,
                          BufferRole output, bool accumulate) {
  std::vector<const Matrix*> matrices;
  for (const MatrixId id : ids) {
    if (id != kAbsent) matrices.push_back(weights_.matrix(id));
  }
  ops_.emplace_back([=, this] {
    backend_.project({.input = buffer(input),
                      .norm = norm,
                      .matrices = matrices,
                      .output = buffer(output),
                      .accumulate = accumulate});
  });
}

void Decoder::add_closing_product(BufferRole input, MatrixId id, const std::optional<NormSpec>& norm, float scale) {
  if (!split_ && !norm && scale == 1) return add_product(input, std::nullopt, {id}, stream, true);
  add_product(input, std::nullopt, {id}, branch);
  add_rank_sum(branch, spec_.hidden);
  add_sum(branch, norm, stream, scale);
}

void Decoder::add_rank_sum(BufferRole values, int width) {
  if (split_) ops_.emplace_back([this, op = AllReduceOp{buffer(values), width}] { backend_.all_reduce(op); });
}

void Decoder::add_sum(BufferRole input, const std::optional<NormSpec>& norm, BufferRole output, float scale,
                      bool accumulate) {
  const AddOp op{.input = buffer(input),
                 .width = spec_.hidden,
                 .norm = load_norm(norm),
                 .norm_width = spec_.hidden,
                 .output = buffer(output),
                 .accumulate = accumulate,
                 .scale = scale};
  ops_.emplace_back([this, op] { backend_.add(op); });
}

}  // namespace nibble
