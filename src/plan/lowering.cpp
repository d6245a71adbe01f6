#include "plan/lowering.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

#include "base/numbers.h"
#include "quant/encoding_choice.h"

namespace nibble {
namespace {

// Every layer uses the same few buffers.
enum class Role : uint8_t {
  residual,
  branch,        // a block's output, before it joins the residual stream
  merged,        // the sum of two branches that have norms of their own
  router,        // logits
  layer_inputs,  // for all layers, side by side
  layer_work,
  projected,  // q, k, v and gate
  attended,
  hidden,  // inside an MLP
};

class Lowering {
 public:
  Lowering(const LoadPlan& plan, const StackSpec& stack, const LoweringOptions& options)
      : plan_(plan), stack_(stack), options_(options), shard_(plan.shards[options.rank]) {}

  Program finish() {
    size_t matrices = 0;
    for (const MatrixShard& part : shard_) matrices += part.copies.count;
    program_.matrices.reserve(matrices);  // with experts, they can be hundreds of thousands
    const bool rounds = plan_.spec->trained_in_bf16 && options_.fast;
    const float scale = rounds ? bf16_to_float(float_to_bf16(stack_.embedding_scale)) : stack_.embedding_scale;
    const MatrixRef table = embed(stack_.embedding, scale, residual_);
    if (stack_.layer_inputs) prepare_layer_inputs(*stack_.layer_inputs);
    for (layer_ = 0; layer_ < std::ssize(stack_.layers); ++layer_) {
      for (const BlockSpec& block : stack_.layers[layer_]) {
        std::visit([&](const auto& body) { lower(block, body); }, block.body);
      }
    }
    add(LogitsOp{.input = residual_,
                 .norm = *norm(stack_.final_norm),
                 .head = plan_.binding->head_is_embedding ? table : matrix(stack_.head),
                 .cap = stack_.logit_cap,
                 .first_token = static_cast<int>(shard_[stack_.head].rows.first),
                 .vocab = plan_.spec->vocab});
    return std::move(program_);
  }

 private:
  void lower(const BlockSpec& block, const AttentionSpec& attention) {
    const HeadShard heads = split_heads(attention.math, plan_.options.ranks, options_.rank);
    AttentionMath math = attention.math;
    math.q_heads = static_cast<int>(heads.q.count);
    math.kv_heads = static_cast<int>(heads.kv.count);
    if (math.kv_source != KvSource::other_layer) {
      cache_of_layer_[layer_] = static_cast<CacheRef>(program_.caches.size());
      program_.caches.push_back({math.kv_heads, math.head_dim, math.mask, plan_.options.fp8_cache, layer_});
    }
    const AttentionOp op{.projected = buffer(Role::projected, math.projected_width()),
                         .math = math,
                         .q_norm = norm(attention.q_norm),
                         .k_norm = norm(attention.k_norm),
                         .v_norm = norm(attention.v_norm),
                         .frequencies = constant(attention.rope.frequencies_for(options_.context)),
                         .sinks = vector(attention.sinks, heads.q),
                         .cache = cache_of_layer_.at(attention.cache_layer),
                         .output = buffer(Role::attended, math.q_width())};
    project(residual_, block.norm, {attention.q, attention.k, attention.v, attention.gate}, op.projected);
    add(op);
    close(block, op.output, attention.output);
  }

  void lower(const BlockSpec& block, const MlpSpec& mlp) { close(block, open_mlp(block, mlp), mlp.down); }

  // The shared expert's first half comes just before the router, so that a GPU can run the two side by side.
  void lower(const BlockSpec& block, const MoeSpec& moe) {
    const bool normed_apart = moe.experts_output_norm || moe.shared_output_norm;
    const BufferRef output = !normed_apart && adds_in_place(block) ? residual_ : branch_;
    const BufferRef shared = moe.shared ? open_mlp(block, *moe.shared) : kAbsent;
    route(block, moe, output);
    if (!normed_apart) {
      if (moe.shared) project(shared, std::nullopt, {moe.shared->down}, output, true);
      if (output == residual_) return;
      all_reduce(branch_);
      return join(block, branch_);
    }
    const BufferRef merged = buffer(Role::merged, stack_.hidden);
    all_reduce(branch_);
    add(AddOp{branch_, stack_.hidden, norm(moe.experts_output_norm), stack_.hidden, merged, false});
    if (moe.shared) {
      project(shared, std::nullopt, {moe.shared->down}, branch_);
      all_reduce(branch_);
      add(AddOp{branch_, stack_.hidden, norm(moe.shared_output_norm), stack_.hidden, merged});
    }
    join(block, merged);
  }

  void lower(const BlockSpec& block, const LayerInputSpec& input) {
    const int width = stack_.layer_inputs->width;
    const BufferRef work = buffer(Role::layer_work, width);
    project(residual_, block.norm, {input.gate}, work);
    add(ModulateOp{work, width, input.activation, buffers_.at(Role::layer_inputs), layer_ * width});
    project(work, std::nullopt, {input.projection}, branch_);
    join(block, branch_);
  }

  MatrixRef embed(MatrixId id, float scale, BufferRef output) {
    const MatrixRef table = matrix(id);
    add(EmbedOp{table, static_cast<int>(shard_[id].rows.first), scale, output});
    all_reduce(output);
    return table;
  }

  void prepare_layer_inputs(const LayerInputsSpec& inputs) {
    const auto width = static_cast<int>(shard_[inputs.table].cols.count);
    const BufferRef all = buffer(Role::layer_inputs, width);
    const BufferRef work = buffer(Role::layer_work, width);
    embed(inputs.table, std::sqrt(static_cast<float>(inputs.width)), all);
    project(residual_, std::nullopt, {inputs.projection}, work);
    add(AddOp{work, width, norm(inputs.norm), inputs.width, all, true, constant({1 / std::numbers::sqrt2_v<float>})});
  }

  // Gives the input of its down projection.
  BufferRef open_mlp(const BlockSpec& block, const MlpSpec& mlp) {
    const BufferRef hidden = buffer(Role::hidden, shard_[mlp.down].cols.count);
    add(GatedOp{residual_, norm(block.norm), matrix(mlp.gate), matrix(mlp.up), mlp.activation, hidden});
    return hidden;
  }

  void route(const BlockSpec& block, const MoeSpec& moe, BufferRef output) {
    const BufferRef logits = buffer(Role::router, moe.math.experts);
    project(residual_, moe.router_norm ? moe.router_norm : block.norm, {moe.router}, logits);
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
    add(std::move(op));
  }

  // Whether a block's last product can add straight to the residual stream.
  bool adds_in_place(const BlockSpec& block) const {
    return plan_.options.ranks == 1 && !block.output_norm && block.scalar == kAbsent;
  }

  // Ends a block with a product of which each rank has some columns.
  void close(const BlockSpec& block, BufferRef input, MatrixId id) {
    if (adds_in_place(block)) return project(input, std::nullopt, {id}, residual_, true);
    project(input, std::nullopt, {id}, branch_);
    all_reduce(branch_);
    join(block, branch_);
  }

  void join(const BlockSpec& block, BufferRef output) {
    add(AddOp{output, stack_.hidden, norm(block.output_norm), stack_.hidden, residual_, true, vector(block.scalar)});
  }

  void project(BufferRef input, const std::optional<NormSpec>& input_norm, std::initializer_list<MatrixId> ids,
               BufferRef output, bool accumulate = false) {
    ProjectOp op{.input = input, .norm = norm(input_norm), .output = output, .accumulate = accumulate};
    for (const MatrixId id : ids) {
      if (id != kAbsent) op.matrices.push_back(matrix(id));
    }
    add(std::move(op));
  }

  void all_reduce(BufferRef values) {
    if (plan_.options.ranks > 1) add(AllReduceOp{values});
  }

  void add(Op op) { program_.ops.push_back(std::move(op)); }

  BufferRef buffer(Role role, int64_t width) {
    const auto [entry, fresh] = buffers_.try_emplace(role, static_cast<BufferRef>(program_.buffers.size()));
    if (fresh) {
      program_.buffers.push_back(
          {.float32 = role != Role::projected && role != Role::attended && role != Role::hidden});
    }
    int& most = program_.buffers[entry->second].width;
    most = std::max(most, static_cast<int>(width));
    return entry->second;
  }

  MatrixRef matrix(MatrixId id, int expert = 0) {
    const QuantMatrix part = shard_[id].cut(plan_.binding->matrices[id][expert]);
    program_.matrices.push_back({planned_encoding(part, options_.column_multiple), part.has_transforms(), id, expert});
    return static_cast<MatrixRef>(program_.matrices.size()) - 1;
  }

  // Ops that share a vector get the same reference, by which a backend sees that their inputs agree.
  VectorRef vector(VectorId id, std::optional<Range> part = std::nullopt) {
    if (id == kAbsent) return kAbsent;
    const auto [entry, fresh] = vectors_.try_emplace(id, static_cast<VectorRef>(program_.vectors.size()));
    if (fresh) program_.vectors.push_back({{}, id, part.value_or(Range{0, plan_.spec->vectors[id].size})});
    return entry->second;
  }

  VectorRef constant(std::vector<float> values) {
    if (values.empty()) return kAbsent;
    program_.vectors.push_back({std::move(values)});
    return static_cast<VectorRef>(program_.vectors.size()) - 1;
  }

  std::optional<Norm> norm(const std::optional<NormSpec>& spec) {
    return spec ? std::optional(Norm{vector(spec->weight), spec->epsilon}) : std::nullopt;
  }

  const LoadPlan& plan_;
  const StackSpec& stack_;
  LoweringOptions options_;
  const RankShard& shard_;
  Program program_;
  std::map<Role, BufferRef> buffers_;
  std::map<VectorId, VectorRef> vectors_;
  std::map<int, CacheRef> cache_of_layer_;
  BufferRef residual_ = buffer(Role::residual, stack_.hidden);
  BufferRef branch_ = buffer(Role::branch, stack_.hidden);
  int layer_ = 0;
};

}  // namespace

Program lower(const LoadPlan& plan, const LoweringOptions& options) {
  return Lowering(plan, plan.spec->decoder, options).finish();
}

}  // namespace nibble
