#include "models/families.h"
#include "models/recurrent.h"

#include <fmt/core.h>

namespace nibble {

namespace {

SpecBuilder start(const Config& config) {
  SpecBuilder builder(config);
  StackSpec& decoder = builder.spec().decoder;
  decoder.embedding_scale = static_cast<float>(config["embedding_multiplier"].number_or(1));
  decoder.branch_scale = static_cast<float>(config["residual_multiplier"].number_or(1));
  builder.scale_logits(static_cast<float>(1 / config["logits_scaling"].positive_or(1)));
  return builder;
}

AttentionSpec granite_attention(SpecBuilder& builder, const Config& config, bool rotates) {
  const bool bias = config["attention_bias"].flag_or(false);
  AttentionSpec spec = builder.attention({.qkv_bias = bias, .output_bias = bias, .rotates = rotates});
  spec.math.score_scale = static_cast<float>(config["attention_multiplier"].positive_or(1));
  return spec;
}

RecurrentSpec mamba(SpecBuilder& builder, const Config& config) {
  MambaKeys keys{config["mamba_n_heads"],         config["mamba_d_head"], config["mamba_n_groups"],
                 config["mamba_d_state"],         config["mamba_d_conv"], config["time_step_limit"],
                 config["mamba_conv_bias"].flag()};
  if (!keys.head_dim.is_number()) {
    const int64_t width = int64_t{config["mamba_expand"].size()} * builder.spec().decoder.hidden;
    keys.head_dim = Config::parse(fmt::format(R"({{"auto": {}}})", width / keys.heads.size()), "mamba_d_head")["auto"];
  }
  return mamba2(builder, "mamba", keys);
}

Body hybrid_mlp(SpecBuilder& builder, const Config& config) {
  const MlpSpec shared = builder.mlp({"shared_mlp"}, config["shared_intermediate_size"].size());
  if (config["num_local_experts"].integer() == 0) return shared;
  MoeSpec moe = builder.moe(
      {"block_sparse_moe.router.layer", "block_sparse_moe.router"}, ModuleClass::linear,
      {.modules = {"block_sparse_moe", "block_sparse_moe.experts"}, .width = config["intermediate_size"].size()});
  moe.math.renormalize = true;
  moe.shared = shared;
  return moe;
}

}  // namespace

ModelSpec describe_granite(const Config& stored) {
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 2048})");
  SpecBuilder builder = start(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm", granite_attention(builder, config, true));
    builder.add_block("post_attention_layernorm",
                      builder.mlp({"mlp"}, config["intermediate_size"].size(), config["mlp_bias"].flag_or(false)));
  }
  return builder.finish();
}

ModelSpec describe_granitemoehybrid(const Config& stored) {
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 2048, "num_local_experts": 8,
      "num_experts_per_tok": 2, "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1,
      "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true})");
  const bool rotates = config["position_embedding_type"].text_or("nope") == "rope";
  SpecBuilder builder = start(config);
  builder.name_mlps({.gate_and_up = "input_linear", .down = "output_linear"});
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm", builder.layer_is_recurrent(true)
                                             ? Body(mamba(builder, config))
                                             : granite_attention(builder, config, rotates));
    builder.add_block("post_attention_layernorm", hybrid_mlp(builder, config));
  }
  return builder.finish();
}

}  // namespace nibble
