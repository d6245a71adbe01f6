#include "models/families.h"
#include "models/spec_builder.h"

#include <algorithm>

namespace nibble {

namespace {

// In no_rope_layers, 1 means that the layer does use RoPE.
AttentionSpec llama4_attention(SpecBuilder& builder, const Config& config, int n) {
  const bool rotates =
      builder.layer_entry(config["no_rope_layers"]).flag_or((n + 1) % config["no_rope_layer_interval"].size_or(4) != 0);
  const bool bias = config["attention_bias"].flag_or(false);
  AttentionOptions options{
      .layer_type = builder.layer_type(false), .qkv_bias = bias, .output_bias = bias, .rotates = rotates};
  if (!config["layer_types"] && rotates && config["attention_chunk_size"]) options.layer_type = kChunkedAttention;
  AttentionSpec spec = builder.attention(options);
  if (rotates) {
    spec.math.rotary.adjacent = true;
    spec.math.norm_after_rotary = true;
    if (config["use_qk_norm"].flag_or(true)) spec.q_norm = spec.k_norm = builder.weightless_norm();
    return spec;
  }
  if (config["attn_temperature_tuning"].flag_or(true)) {
    spec.math.temperature_period = config["floor_scale"].size_or(8192);
    spec.math.temperature_offset = 1;
    spec.math.temperature_gain = static_cast<float>(config["attn_scale"].number_or(0.1));
  }
  return spec;
}

bool has_experts(const Config& config, int n) {
  if (config["moe_layers"]) return std::ranges::count(config["moe_layers"].items(), n, &Config::integer) != 0;
  return (n + 1) % config["interleave_moe_layer_step"].size_or(1) == 0;
}

}  // namespace

ModelSpec describe_llama4(const Config& stored) {
  const Config config =
      with_defaults(stored, R"({"max_position_embeddings": 131072, "head_dim": 128, "rms_norm_eps": 1e-5,
      "rope_theta": 5e5, "attention_chunk_size": 8192, "num_local_experts": 16, "num_experts_per_tok": 1})");
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm", llama4_attention(builder, config, n));
    if (!has_experts(config, n)) {
      builder.add_block("post_attention_layernorm",
                        builder.mlp({"feed_forward"}, config["intermediate_size_mlp"].size()));
      continue;
    }
    const int width = config["intermediate_size"].size();
    MoeSpec moe = builder.moe({"feed_forward.router"}, ModuleClass::linear,
                              {.modules = {"feed_forward.experts"}, .width = width, .inputs_first = true});
    moe.math.score = RouterScore::sigmoid;
    moe.math.weighs_input = true;
    moe.shared = builder.mlp({"feed_forward.shared_expert", "feed_forward.shared_experts"}, width);
    builder.add_block("post_attention_layernorm", moe);
  }
  return builder.finish();
}

}  // namespace nibble
