#include "plan/stack_lowering.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/numbers.h"
#include "quant/encoding_choice.h"
#include "quant/sources/rounded_source.h"

namespace nibble {

StackLowering::StackLowering(const LoadPlan& plan, const LoweringOptions& options, ProgramInMaking& making)
    : plan_(plan), options_(options), making_(making), whole_matrices_(shard_.size(), kAbsent) {}

void StackLowering::embed_tokens() {
  look_up_tokens(stack_.embedding_norm ? branch_ : residual_);
  if (stack_.embedding_norm) {
    add(AddOp{branch_, stack_.hidden, norm(stack_.embedding_norm), stack_.hidden, residual_, false});
  }
  if (plan_.tower) add(InjectOp{residual_, stack_.hidden});
  if (stack_.learned_positions) add_positions(*stack_.learned_positions);
  if (stack_.layer_inputs) prepare_layer_inputs(*stack_.layer_inputs);
}

void StackLowering::look_up_tokens(BufferRef output) {
  const bool rounds = plan_.spec->trained_in_bf16 && options_.fast;
  embed(stack_.embedding, rounds ? bf16_to_float(float_to_bf16(stack_.embedding_scale)) : stack_.embedding_scale,
        output);
}

void StackLowering::run_layer(int layer, BufferRef attention_input) {
  layer_ = layer;
  attention_input_ = attention_input == kAbsent ? residual_ : attention_input;
  for (const BlockSpec& block : stack_.layers[layer]) {
    std::visit([&](const auto& body) { lower(block, body); }, block.body);
    if (block.post_norm) layer_norm(*block.post_norm);
  }
}

void StackLowering::fill_cache(int layer, BufferRef input, bool with_norm) {
  layer_ = layer;
  const BlockSpec& block = stack_.layers[layer].front();
  const auto* attention = std::get_if<AttentionSpec>(&block.body);
  if (attention == nullptr) {
    attend(block, std::get<LatentAttentionSpec>(block.body));
    return;
  }
  AttentionOp op = attention_op(*attention);
  op.math.q_heads = 0;
  op.math.gate = OutputGate::none;
  project(input, with_norm ? block.norm : std::nullopt, {attention->k, attention->v}, op.projected);
  add(op);
}

LogitsOp StackLowering::logits(std::optional<CodeKind> codes) {
  const MatrixId head = plan_.binding->head_is_embedding ? stack_.embedding : stack_.head;
  const Range rows = shard_[head].rows;
  const QuantMatrix& stored = plan_.binding->matrices[head].front();
  return {.input = residual_,
          .norm = *norm(stack_.final_norm),
          .head = codes && stored.dense() && !stored.has_transforms() ? packed(head, 0, rows, codes) : matrix(head),
          .cap = stack_.logit_cap,
          .first_token = static_cast<int>(rows.first),
          .vocab = static_cast<int>(plan_.spec->matrices[head].rows)};
}

// The head takes every row, and not just the pooled one, as that costs next to nothing and needs no op of its own.
void StackLowering::pool(const PoolerSpec& pooler) {
  BufferRef rows = residual_;
  if (stack_.final_norm) {
    add(AddOp{residual_, stack_.hidden, norm(stack_.final_norm), stack_.hidden, rows = branch_, false});
  }
  if (pooler.labels.empty()) return add(PoolOp{rows, stack_.hidden, pooler.kind});
  if (pooler.dense != kAbsent) {
    const BufferRef squashed = buffer(BufferRole::hidden, stack_.hidden);
    add(GatedOp{rows, std::nullopt, kAbsent, matrix(pooler.dense), Activation::tanh, squashed});
    rows = squashed;
  }
  const auto width = static_cast<int>(pooler.labels.size());
  ProjectOp logits{.input = rows, .output = buffer(BufferRole::router, width)};
  for (const int label : pooler.labels) logits.matrices.push_back(packed(stack_.head, 0, {label, 1}));
  add(logits);
  add(PoolOp{logits.output, width, pooler.kind});
}

CacheRef StackLowering::own_cache(KvCache cache) {
  // No later step reads an encoder's keys and values, so each layer writes over those of the first.
  const bool reuses = target_ == nullptr && cache.mask.kind == MaskKind::bidirectional;
  const auto [entry, fresh] =
      cache_of_layer_.try_emplace(reuses ? 0 : layer_, static_cast<CacheRef>(program_.caches.size()));
  if (!reuses && cache.mask.kind == MaskKind::bidirectional) {
    cache.mask.kind = cache.mask.span == 0 ? MaskKind::causal : MaskKind::sliding;
  }
  cache.fp8 = making_.fp8_cache;
  cache.layer = target_ == nullptr ? layer_ : kAbsent;
  if (fresh) program_.caches.push_back(cache);
  return entry->second;
}

AttentionOp StackLowering::attention_op(const AttentionSpec& attention) {
  const HeadShard heads =
      split_heads(attention.math.q_heads, attention.math.kv_heads, plan_.options.ranks, options_.rank);
  AttentionMath math = attention.math;
  math.q_heads = static_cast<int>(heads.q.count);
  math.kv_heads = static_cast<int>(heads.kv.count);
  const bool assists = target_ != nullptr && plan_.spec->drafter->method == DraftMethod::assistant;
  return {.projected = buffer(BufferRole::projected, math.projected_width()),
          .math = math,
          .q_norm = norm(attention.norms_span_heads ? std::nullopt : attention.q_norm),
          .k_norm = norm(attention.norms_span_heads ? std::nullopt : attention.k_norm),
          .v_norm = norm(attention.v_norm),
          .frequencies = constant(attention.rope.frequencies_for(options_.context)),
          .sinks = vector(attention.sinks, {heads.q}),
          .cache = math.kv_source == KvSource::other_layer
                       ? (assists ? target_ : this)->cache_of_layer_.at(attention.cache_layer)
                       : own_cache({math.kv_heads, math.head_dim, math.mask}),
          .output = buffer(BufferRole::attended, math.output_width())};
}

void StackLowering::lower(const BlockSpec& block, const AttentionSpec& attention) {
  const AttentionOp op = attention_op(attention);
  const AttentionMath& math = op.math;
  project(attention_input_, block.norm, {attention.q, attention.k, attention.v, attention.gate}, op.projected);
  if (attention.norms_span_heads) {
    const HeadShard heads =
        split_heads(attention.math.q_heads, attention.math.kv_heads, plan_.options.ranks, options_.rank);
    const auto span = [&](const NormSpec& spec, int first, Range own, int all, int holders, int column) {
      const Range part = own.times(math.head_dim);
      return NormSpan{first,  static_cast<int>(part.count),         1, {vector(spec.weight, {part}), spec.epsilon},
                      column, 1 / static_cast<float>(all * holders)};
    };
    normalize(op.projected,
              {span(*attention.q_norm, 0, heads.q, attention.math.q_width(), 1, 0),
               span(*attention.k_norm, math.q_width(), heads.kv, attention.math.k_width(), heads.kv_holders, 1)},
              plan_.options.ranks > 1 ? 2 : 0);
  }
  add(op);
  close(block, op.output, attention.output);
}

void StackLowering::lower(const BlockSpec& block, const LatentAttentionSpec& attention) {
  close(block, attend(block, attention), attention.output);
}

BufferRef StackLowering::attend(const BlockSpec& block, const LatentAttentionSpec& attention) {
  LatentMath math = attention.math;
  math.heads = static_cast<int>(shard_[attention.output].cols.count / math.value_dim);
  const int q_rank = attention.q_down == kAbsent ? 0 : static_cast<int>(shard_[attention.q_down].rows.count);
  LatentAttentionOp op{.queries = buffer(BufferRole::projected, int64_t{math.heads} * math.query_dim()),
                       .latents = buffer(BufferRole::latents, q_rank + math.cached_dim()),
                       .first_latent = q_rank,
                       .math = math,
                       .norm = *norm(attention.kv_norm),
                       .frequencies = constant(attention.rope.frequencies_for(options_.context)),
                       .cache = own_cache({.kv_heads = 1, .head_dim = math.cached_dim(), .latent_rank = math.rank}),
                       .output = buffer(BufferRole::attended, int64_t{math.heads} * math.value_dim)};
  const Range rows = shard_[attention.kv_up].rows;
  for (int64_t first = rows.first; first < rows.end(); first += math.free_dim + math.value_dim) {
    op.key_ups.push_back(decoded(attention.kv_up, {first, math.free_dim}, MatrixForm::transposed));
    op.value_ups.push_back(decoded(attention.kv_up, {first + math.free_dim, math.value_dim}, MatrixForm::decoded));
  }
  project(residual_, block.norm, {attention.q_down, attention.kv_down}, op.latents);
  project(q_rank == 0 ? residual_ : op.latents, q_rank == 0 ? block.norm : attention.q_norm, {attention.q}, op.queries);
  add(op);
  return op.output;
}

void StackLowering::lower(const BlockSpec& block, const RecurrentSpec& spec) {
  const RecurrentShard shard = split_recurrent(spec, plan_.options.ranks, options_.rank);
  const RecurrentMath& math = shard.math;
  const RecurrentOp op{.projected = buffer(BufferRole::projected, math.projected_width()),
                       .gates = buffer(BufferRole::gates, math.gates_width()),
                       .math = math,
                       .filters = vector(spec.filters, shard.channels, math.taps),
                       .filter_bias = vector(spec.filter_bias, shard.channels),
                       .log_rates = vector(spec.log_rates, {shard.heads.q}),
                       .step_bias = vector(spec.step_bias, {shard.heads.q}),
                       .skips = vector(spec.skips, {shard.heads.q}),
                       .norm = math.delta() ? norm(spec.norm) : std::nullopt,
                       .first_block = program_.state.blocks,
                       .output = buffer(BufferRole::attended, math.value_width())};
  const StateLayout layout(math);
  program_.state = {op.first_block + layout.blocks(), layout.block_floats() * int{sizeof(float)}};
  project_runs(block.norm, shard.projected, op.projected);
  project_runs(block.norm, shard.gates, op.gates);
  add(op);
  if (!math.delta()) {
    const NormSpan span{.run = math.ratio() * math.value_dim,
                        .runs = math.key_heads,
                        .norm = {vector(spec.norm.weight, {shard_[spec.output].cols}), spec.norm.epsilon},
                        .mean_column = static_cast<int>(shard.heads.kv.first),
                        .share = 1 / static_cast<float>(spec.math.ratio() * math.value_dim)};
    normalize(op.output, {span}, plan_.options.ranks > spec.math.key_heads ? spec.math.key_heads : 0);
  }
  close(block, op.output, spec.output);
}

void StackLowering::lower(const BlockSpec& block, const MlpSpec& mlp) { close(block, open_mlp(block, mlp), mlp.down); }

// The shared expert's first half comes just before the router, so that a GPU can run the two side by side.
void StackLowering::lower(const BlockSpec& block, const MoeSpec& moe) {
  const bool normed_apart = moe.experts_output_norm || moe.shared_output_norm;
  const BufferRef output = !normed_apart && adds_in_place(block) ? residual_ : branch_;
  const BufferRef shared = moe.shared && !shared_is_alike(moe) ? open_mlp(block, *moe.shared) : kAbsent;
  route(block, moe, shared, output);
  if (!normed_apart) {
    if (shared != kAbsent && moe.shared_gate == kAbsent) {
      project(shared, std::nullopt, {moe.shared->down}, output, true);
    }
    if (output == residual_) return;
    all_reduce(branch_);
    return join(block, branch_);
  }
  const BufferRef merged = buffer(BufferRole::merged, stack_.hidden);
  all_reduce(branch_);
  add(AddOp{branch_, stack_.hidden, norm(moe.experts_output_norm), stack_.hidden, merged, false});
  if (moe.shared) {
    project(shared, std::nullopt, {moe.shared->down}, branch_);
    all_reduce(branch_);
    add(AddOp{branch_, stack_.hidden, norm(moe.shared_output_norm), stack_.hidden, merged});
  }
  join(block, merged);
}

void StackLowering::lower(const BlockSpec& block, const LayerInputSpec& input) {
  const int width = stack_.layer_inputs->width;
  const BufferRef work = buffer(BufferRole::layer_work, width);
  project(residual_, block.norm, {input.gate}, work);
  add(ModulateOp{work, width, input.activation, making_.buffers.at(BufferRole::layer_inputs), layer_ * width});
  project(work, std::nullopt, {input.projection}, branch_);
  join(block, branch_);
}

void StackLowering::embed(MatrixId id, float scale, BufferRef output) {
  add(EmbedOp{matrix(id), static_cast<int>(shard_[id].rows.first), scale, output});
  all_reduce(output);
}

// Every rank holds these small tables whole.
void StackLowering::add_positions(const LearnedPositionsSpec& spec) {
  add(EmbedOp{matrix(spec.positions), -spec.first_position, 1, residual_, EmbedKey::position, true});
  add(EmbedOp{matrix(spec.segments), 0, 1, residual_, EmbedKey::segment, true});
  layer_norm(spec.norm);
}

void StackLowering::layer_norm(const LayerNormSpec& spec) {
  add(LayerNormOp{residual_, stack_.hidden, {vector(spec.weight), spec.epsilon}, vector(spec.bias)});
}

void StackLowering::prepare_layer_inputs(const LayerInputsSpec& inputs) {
  const auto width = static_cast<int>(shard_[inputs.table].cols.count);
  const BufferRef all = buffer(BufferRole::layer_inputs, width);
  const BufferRef work = buffer(BufferRole::layer_work, width);
  embed(inputs.table, std::sqrt(static_cast<float>(inputs.width)), all);
  project(residual_, std::nullopt, {inputs.projection}, work);
  add(AddOp{work, width, norm(inputs.norm), inputs.width, all, true, constant({1 / std::numbers::sqrt2_v<float>})});
}

// Gives the input of its down projection.
BufferRef StackLowering::open_mlp(const BlockSpec& block, const MlpSpec& mlp) {
  const BufferRef hidden = buffer(BufferRole::hidden, shard_[mlp.down].cols.count);
  add(GatedOp{residual_, norm(block.norm), matrix(mlp.gate), matrix(mlp.up), mlp.activation, hidden});
  return hidden;
}

// Whether the shared expert can run as one more of the routed ones, which saves its own products.
bool StackLowering::shared_is_alike(const MoeSpec& moe) const {
  const auto alike = [&](MatrixId shared, MatrixId routed) {
    if (shared == kAbsent || routed == kAbsent) return shared == routed;
    const auto encoding = [&](MatrixId id) { return encoding_of(id, 0, shard_[id].rows, plan_.codes_at_load(id)); };
    return encoding(shared) == encoding(routed);
  };
  const bool apart = moe.experts_norm || moe.experts_output_norm || moe.shared_output_norm ||
                     moe.shared_gate != kAbsent || moe.to_latent != kAbsent || moe.math.weighs_input;
  return !apart && moe.math.top_k < kMaxTopK && moe.math.experts < kMaxExperts &&
         moe.shared->activation == moe.experts.activation && alike(moe.shared->gate, moe.experts.gate) &&
         alike(moe.shared->up, moe.experts.up) && alike(moe.shared->down, moe.experts.down);
}

// It also finishes a shared expert that has a gate, or that has not been opened.
void StackLowering::route(const BlockSpec& block, const MoeSpec& moe, BufferRef shared, BufferRef output) {
  const BufferRef logits = buffer(BufferRole::router, moe.math.experts + (moe.shared_gate == kAbsent ? 0 : 1));
  project(residual_, moe.router_norm ? moe.router_norm : block.norm, {moe.router, moe.shared_gate}, logits);
  MoeOp op{.input = residual_,
           .width = stack_.hidden,
           .norm = norm(moe.experts_norm ? moe.experts_norm : block.norm),
           .router_logits = logits,
           .router = moe.math,
           .selection_bias = vector(moe.selection_bias),
           .expert_factors = vector(moe.expert_factors),
           .experts = std::vector<std::optional<Expert>>(moe.math.experts),
           .activation = moe.experts.activation,
           .output = output,
           .accumulate = output == residual_};
  const Range own = shard_[moe.experts.down].copies;
  for (auto n = static_cast<int>(own.first); n < own.end(); ++n) {
    op.experts[n] = {matrix(moe.experts.gate, n), matrix(moe.experts.up, n), matrix(moe.experts.down, n)};
  }
  if (moe.shared && shared == kAbsent) {
    op.experts.emplace_back(Expert{matrix(moe.shared->gate), matrix(moe.shared->up), matrix(moe.shared->down)});
  }
  if (moe.shared_gate != kAbsent) {
    op.shared = buffer(BufferRole::merged, stack_.hidden);
    project(shared, std::nullopt, {moe.shared->down}, op.shared);
  }
  if (moe.to_latent == kAbsent) return add(std::move(op));

  op.width = static_cast<int>(shard_[moe.to_latent].rows.count);
  op.input = buffer(BufferRole::latents, op.width);
  op.norm = std::nullopt;
  op.output = buffer(BufferRole::merged, op.width);
  op.accumulate = false;
  project(residual_, block.norm, {moe.to_latent}, op.input);
  add(op);
  project(op.output, std::nullopt, {moe.from_latent}, output, output == residual_);
}

// With any `shared_means`, the ranks first sum so many mean squares.
void StackLowering::normalize(BufferRef values, const std::vector<NormSpan>& spans, int shared_means) {
  if (shared_means == 0) return add(NormOp{values, spans});
  const BufferRef means = buffer(BufferRole::mean_squares, shared_means);
  add(MeanSquareOp{values, spans, means});
  all_reduce(means);
  add(NormOp{values, spans, means});
}

// Whether a block's last product can add straight to the residual stream.
bool StackLowering::adds_in_place(const BlockSpec& block) const {
  return plan_.options.ranks == 1 && !block.output_norm && block.scalar == kAbsent && stack_.branch_scale == 1;
}

// Ends a block with a product of which each rank has some columns.
void StackLowering::close(const BlockSpec& block, BufferRef input, MatrixId id) {
  if (adds_in_place(block)) return project(input, std::nullopt, {id}, residual_, true);
  project(input, std::nullopt, {id}, branch_);
  all_reduce(branch_);
  join(block, branch_);
}

void StackLowering::join(const BlockSpec& block, BufferRef output) {
  add(AddOp{output, stack_.hidden, norm(block.output_norm), stack_.hidden, residual_, true, vector(block.scalar),
            stack_.branch_scale});
}

void StackLowering::project(BufferRef input, const std::optional<NormSpec>& input_norm,
                            std::initializer_list<MatrixId> ids, BufferRef output, bool accumulate) {
  ProjectOp op{.input = input, .norm = norm(input_norm), .output = output, .accumulate = accumulate};
  for (const MatrixId id : ids) {
    if (id != kAbsent) op.matrices.push_back(matrix(id));
  }
  add(std::move(op));
}

void StackLowering::project_runs(const std::optional<NormSpec>& input_norm, const std::vector<RowsShard>& runs,
                                 BufferRef output) {
  ProjectOp op{.input = residual_, .norm = norm(input_norm), .output = output};
  for (const RowsShard& run : runs) op.matrices.push_back(packed(run.matrix, 0, run.rows));
  add(std::move(op));
}

void StackLowering::all_reduce(BufferRef values) {
  if (plan_.options.ranks > 1) add(AllReduceOp{values});
}

void StackLowering::add(Op op) { making_.ops->push_back(std::move(op)); }

BufferRef StackLowering::buffer(BufferRole role, int64_t width) {
  const auto [entry, fresh] = making_.buffers.try_emplace(role, static_cast<BufferRef>(program_.buffers.size()));
  if (fresh) {
    program_.buffers.push_back(
        {.float32 = role != BufferRole::projected && role != BufferRole::attended && role != BufferRole::hidden});
  }
  int& most = program_.buffers[entry->second].width;
  most = std::max(most, static_cast<int>(width));
  return entry->second;
}

// Passes share it.
MatrixRef StackLowering::matrix(MatrixId id, int expert) {
  if (id == kAbsent) return kAbsent;
  if (expert != 0) return packed(id, expert, shard_[id].rows);
  if (whole_matrices_[id] == kAbsent) whole_matrices_[id] = packed(id, 0, shard_[id].rows);
  return whole_matrices_[id];
}

Encoding StackLowering::encoding_of(MatrixId id, int expert, Range rows, std::optional<CodeKind> codes) const {
  const Range cols = shard_[id].cols;
  return codes ? rounded_encoding(rows.count, cols.count, *codes, column_multiple_)
               : planned_encoding(cut_matrix(plan_.binding->matrices[id][expert], rows, cols), column_multiple_);
}

// As the plan has it, unless it is to be quantized to these `codes`.
MatrixRef StackLowering::packed(MatrixId id, int expert, Range rows, std::optional<CodeKind> codes) {
  if (!codes) codes = plan_.codes_at_load(id, expert);
  program_.matrices.push_back({encoding_of(id, expert, rows, codes),
                               plan_.binding->matrices[id][expert].has_transforms(), id, expert, rows, shard_[id].cols,
                               codes ? MatrixForm::rounded : MatrixForm::packed, target_ != nullptr});
  return static_cast<MatrixRef>(program_.matrices.size()) - 1;
}

MatrixRef StackLowering::decoded(MatrixId id, Range rows, MatrixForm form) {
  const Range cols = shard_[id].cols;
  Encoding encoding{.codes = options_.costs == nullptr ? CodeKind::f32 : options_.costs->decoded_codes(),
                    .rows = rows.count,
                    .inputs = cols.count};
  if (form == MatrixForm::transposed) std::swap(encoding.rows, encoding.inputs);
  encoding.cols = round_up(encoding.inputs, column_multiple_);
  program_.matrices.push_back({encoding, false, id, 0, rows, cols, form, target_ != nullptr});
  return static_cast<MatrixRef>(program_.matrices.size()) - 1;
}

// Ops that share a vector get the same reference, by which a backend sees that their inputs agree.
VectorRef StackLowering::vector(VectorId id, std::vector<Range> parts, int taps) {
  if (id == kAbsent) return kAbsent;
  if (parts.empty()) parts = {{0, plan_.spec->vectors[id].size}};
  for (Range& part : parts) part = part.times(taps);
  const auto [entry, fresh] = vectors_.try_emplace(id, static_cast<VectorRef>(program_.vectors.size()));
  if (fresh) program_.vectors.push_back({{}, id, std::move(parts), taps, target_ != nullptr});
  return entry->second;
}

VectorRef StackLowering::constant(std::vector<float> values) {
  if (values.empty()) return kAbsent;
  program_.vectors.push_back({std::move(values)});
  return static_cast<VectorRef>(program_.vectors.size()) - 1;
}

std::optional<Norm> StackLowering::norm(const std::optional<NormSpec>& spec) {
  return spec ? std::optional(Norm{vector(spec->weight), spec->epsilon}) : std::nullopt;
}

}  // namespace nibble
