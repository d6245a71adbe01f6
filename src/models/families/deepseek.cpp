#include "models/families/deepseek.h"

#include "models/families.h"

#include <cmath>

namespace nibble {

namespace {

// transformers gives the two inner norms this, whatever rms_norm_eps says.
constexpr float kInnerEpsilon = 1e-6F;

int latent_size(const Config& key, int most) {
  if (key.size() % kLatentDimMultiple != 0) key.refuse("nibble implements only multiples of 8");
  return size_up_to(key, most);
}

LatentAttentionSpec latent_attention(SpecBuilder& builder, const Config& config, int n) {
  LatentMath math{.heads = size_up_to(config["num_attention_heads"], kMaxHeads),
                  .rank = latent_size(config["kv_lora_rank"], kMaxLatentRank),
                  .free_dim = latent_size(config["qk_nope_head_dim"], kMaxHeadDim),
                  .rope_dim = latent_size(config["qk_rope_head_dim"], kMaxLatentRopeDim),
                  .value_dim = latent_size(config["v_head_dim"], kMaxHeadDim)};
  Rope rope = builder.rope(rope_parameters(config, kFullAttention), math.rope_dim);
  math.rotary = rope.rotary;
  math.rotary.adjacent = config["rope_interleave"].flag_or(true);
  math.score_scale = rope.latent_gain / std::sqrt(static_cast<float>(math.query_dim()));

  const int hidden = builder.spec().decoder.hidden;
  const int64_t heads = math.heads;
  LatentAttentionSpec spec{builder.name_of("self_attn"), n, math, std::move(rope.table)};
  if (const int rank = config["q_lora_rank"].size_or(0); rank != 0) {
    spec.q_down = builder.matrix("self_attn.q_a_proj", rank, hidden);
    spec.q_norm = {builder.norm("self_attn.q_a_layernorm", rank).weight, kInnerEpsilon};
    spec.q = builder.matrix("self_attn.q_b_proj", heads * math.query_dim(), rank);
  } else {
    spec.q = builder.matrix("self_attn.q_proj", heads * math.query_dim(), hidden);
  }
  spec.kv_down = builder.matrix("self_attn.kv_a_proj_with_mqa", math.cached_dim(), hidden);
  spec.kv_norm = {builder.norm("self_attn.kv_a_layernorm", math.rank).weight, kInnerEpsilon};
  spec.kv_up = builder.matrix("self_attn.kv_b_proj", heads * (math.free_dim + math.value_dim), math.rank);
  builder.spec().matrices[spec.kv_up].refuses_bias = true;
  spec.output = builder.matrix("self_attn.o_proj", hidden, heads * math.value_dim);
  return spec;
}

ModelSpec describe_latent(const Config& config) {
  if (config["moe_layer_freq"].size_or(1) != 1) config["moe_layer_freq"].refuse("nibble implements only 1");
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm", latent_attention(builder, config, n));
    builder.add_block("post_attention_layernorm", deepseek_mlp(builder, config, n));
  }
  return builder.finish();
}

}  // namespace

Body deepseek_mlp(SpecBuilder& builder, const Config& config, int n) {
  const bool leading = n < config["first_k_dense_replace"].integer_or(1);
  if (builder.layer_entry(config["mlp_layer_types"]).text_or(leading ? "dense" : "sparse") == "dense") {
    return builder.mlp({"mlp"}, config["intermediate_size"].size());
  }
  const int width = config["moe_intermediate_size"].size();
  MoeSpec moe = builder.moe({"mlp.gate"}, ModuleClass::bare_router, {.modules = {"mlp.experts"}, .width = width});
  builder.route_by_sigmoid(moe, {"mlp.gate.e_score_correction_bias", "mlp.experts.e_score_correction_bias"});
  moe.shared =
      builder.mlp({"mlp.shared_experts", "mlp.shared_expert"}, int64_t{width} * config["n_shared_experts"].size_or(1));
  return moe;
}

ModelSpec describe_deepseek_v3(const Config& stored) {
  return describe_latent(with_defaults(stored, R"({"max_position_embeddings": 4096, "q_lora_rank": 1536,
      "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
      "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5})"));
}

ModelSpec describe_glm4_moe_lite(const Config& stored) {
  return describe_latent(with_defaults(stored, R"({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5,
      "q_lora_rank": 768, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256,
      "routed_scaling_factor": 1.8})"));
}

}  // namespace nibble
