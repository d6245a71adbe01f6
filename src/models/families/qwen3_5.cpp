#include "models/families.h"
#include "models/recurrent.h"

#include <algorithm>

namespace nibble {

namespace {

MoeSpec qwen3_5_experts(SpecBuilder& builder, const Config& config) {
  MoeSpec moe = builder.moe({"mlp.gate"}, ModuleClass::bare_router,
                            {.modules = {"mlp.experts"}, .width = config["moe_intermediate_size"].size()});
  moe.math.renormalize = config["norm_topk_prob"].flag_or(true);
  moe.shared = builder.mlp({"mlp.shared_expert"}, config["shared_expert_intermediate_size"].size());
  moe.shared_gate = builder.matrix("mlp.shared_expert_gate", 1, builder.spec().decoder.hidden);
  builder.spec().matrices[moe.shared_gate].role = "shared_expert.gate";
  return moe;
}

ModelSpec describe_hybrid(const Config& stored, bool has_experts, bool by_key_head) {
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 32768, "head_dim": 256,
      "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
      "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
      "linear_num_value_heads": 32, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})");
  if (!config["attn_output_gate"].flag_or(true)) config["attn_output_gate"].refuse("this family always has that gate");
  const bool bias = config["attention_bias"].flag_or(false);
  SpecBuilder builder(config, 1);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    if (builder.layer_is_recurrent((n + 1) % config["full_attention_interval"].size() != 0)) {
      builder.add_block("input_layernorm", gated_delta_net(builder, config, by_key_head));
    } else {
      AttentionSpec attention = builder.attention(
          {.head_norms = true, .qkv_bias = bias, .output_bias = bias, .gate = OutputGate::after_query});
      attention.math.sigmoid_gate = true;
      builder.add_block("input_layernorm", attention);
    }
    const bool sparse = has_experts && (n + 1) % config["decoder_sparse_step"].size_or(1) == 0 &&
                        std::ranges::count(config["mlp_only_layers"].items(), n, &Config::integer) == 0;
    builder.add_block("post_attention_layernorm", sparse ? Body(qwen3_5_experts(builder, config))
                                                         : builder.mlp({"mlp"}, config["intermediate_size"].size()));
  }
  return builder.finish();
}

}  // namespace

ModelSpec describe_qwen3_5(const Config& config) { return describe_hybrid(config, false, false); }
ModelSpec describe_qwen3_5_moe(const Config& config) { return describe_hybrid(config, true, false); }
ModelSpec describe_qwen3_next(const Config& config) { return describe_hybrid(config, true, true); }

}  // namespace nibble
