#pragma once

#include <map>

#include "plan/lowering.h"

namespace nibble {

// Every layer uses the same few buffers.
enum class BufferRole : uint8_t {
  residual,
  branch,        // a block's output, before it joins the residual stream
  merged,        // the sum of two branches that have norms of their own
  router,        // its logits, or a classifier's
  layer_inputs,  // for all layers, side by side
  layer_work,
  gates,         // of a recurrent layer
  mean_squares,  // of norms that span ranks
  latents,       // what attention or experts narrow their input to
  projected,     // q, k, v and gate
  attended,
  hidden,  // inside an MLP
  taps,    // the model's layers' outputs, side by side; or later a drafter's pair of embedding and state
  state,   // what a drafter takes over from the model, or from its own last draft
};

// What a model's stack and its drafter's share.
struct ProgramInMaking {
  Program program;
  std::vector<Op>* ops = &program.ops;  // that are being added to
  std::map<BufferRole, BufferRef> buffers;
  bool fp8_cache = false;
};

// Turns the parts of one plan's stack into ops, for one rank. A part may be lowered again for another pass.
class StackLowering {
 public:
  StackLowering(const LoadPlan& plan, const LoweringOptions& options, ProgramInMaking& making);

  // For a drafter, which may read the caches of its target.
  void draft_for(const StackLowering& target) { target_ = &target; }

  const StackSpec& stack() const { return stack_; }
  BufferRef residual() const { return residual_; }

  // Starts the residual stream.
  void embed_tokens();
  void look_up_tokens(BufferRef output);
  // Its attention reads the residual stream, unless it is given another input.
  void run_layer(int layer, BufferRef attention_input = kAbsent);
  // Only as much of the layer as writes its keys and values.
  void fill_cache(int layer, BufferRef input, bool with_norm);
  // With any `codes`, on a quantized copy of a dense head.
  LogitsOp logits(std::optional<CodeKind> codes = std::nullopt);

  void pool(const PoolerSpec& pooler);
  void project(BufferRef input, const std::optional<NormSpec>& input_norm, std::initializer_list<MatrixId> ids,
               BufferRef output, bool accumulate = false);
  void add(Op op);
  BufferRef buffer(BufferRole role, int64_t width);
  VectorRef vector(VectorId id, std::vector<Range> parts = {}, int taps = 1);
  std::optional<Norm> norm(const std::optional<NormSpec>& spec);

 private:
  friend class TowerLowering;  // which has blocks of its own

  void lower(const BlockSpec& block, const AttentionSpec& attention);
  void lower(const BlockSpec& block, const LatentAttentionSpec& attention);
  void lower(const BlockSpec& block, const RecurrentSpec& spec);
  void lower(const BlockSpec& block, const MlpSpec& mlp);
  void lower(const BlockSpec& block, const MoeSpec& moe);
  void lower(const BlockSpec& block, const LayerInputSpec& input);
  void embed(MatrixId id, float scale, BufferRef output);
  void add_positions(const LearnedPositionsSpec& spec);
  void layer_norm(const LayerNormSpec& spec);
  void prepare_layer_inputs(const LayerInputsSpec& inputs);
  BufferRef open_mlp(const BlockSpec& block, const MlpSpec& mlp);
  bool shared_is_alike(const MoeSpec& moe) const;
  void route(const BlockSpec& block, const MoeSpec& moe, BufferRef shared, BufferRef output);
  void normalize(BufferRef values, const std::vector<NormSpan>& spans, int shared_means);
  bool adds_in_place(const BlockSpec& block) const;
  void close(const BlockSpec& block, BufferRef input, MatrixId id);
  void join(const BlockSpec& block, BufferRef output);
  void project_runs(const std::optional<NormSpec>& input_norm, const std::vector<RowsShard>& runs, BufferRef output);
  void all_reduce(BufferRef values);
  MatrixRef matrix(MatrixId id, int expert = 0);
  MatrixRef packed(MatrixId id, int expert, Range rows, std::optional<CodeKind> codes = std::nullopt);
  Encoding encoding_of(MatrixId id, int expert, Range rows, std::optional<CodeKind> codes) const;
  MatrixRef decoded(MatrixId id, Range rows, MatrixForm form);
  VectorRef constant(std::vector<float> values);
  AttentionOp attention_op(const AttentionSpec& attention);
  BufferRef attend(const BlockSpec& block, const LatentAttentionSpec& attention);
  CacheRef own_cache(KvCache cache);

  const LoadPlan& plan_;
  const StackSpec& stack_ = plan_.spec->decoder;
  LoweringOptions options_;
  int column_multiple_ = options_.costs == nullptr ? 2 : options_.costs->column_multiple();
  const RankShard& shard_ = plan_.shards[options_.rank];
  ProgramInMaking& making_;
  Program& program_ = making_.program;
  const StackLowering* target_ = nullptr;
  std::vector<MatrixRef> whole_matrices_;  // by MatrixId, once they are in the program
  std::map<VectorId, VectorRef> vectors_;
  std::map<int, CacheRef> cache_of_layer_;
  BufferRef residual_ = buffer(BufferRole::residual, stack_.hidden);
  BufferRef branch_ = buffer(BufferRole::branch, stack_.hidden);
  int layer_ = 0;
  BufferRef attention_input_ = residual_;
};

}  // namespace nibble
