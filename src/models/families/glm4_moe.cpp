#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_glm4_moe(const Config& stored) {
  const Config config = with_defaults(
      stored, R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5})");
  if (config["topk_group"].size_or(1) < config["n_group"].size_or(1)) {
    config["n_group"].refuse("nibble does not route by groups of experts");
  }
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm", builder.attention({.head_norms = config["use_qk_norm"].flag_or(false),
                                                            .qkv_bias = config["attention_bias"].flag_or(false)}));
    if (n < config["first_k_dense_replace"].integer_or(1)) {
      builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()));
      continue;
    }
    const int width = config["moe_intermediate_size"].size();
    MoeSpec moe = builder.moe({"mlp.gate"}, ModuleClass::bare_router, {.modules = {"mlp.experts"}, .width = width});
    moe.selection_bias =
        builder.vector({"mlp.gate.e_score_correction_bias", "mlp.experts.e_score_correction_bias"}, moe.math.experts);
    moe.math.score = RouterScore::sigmoid;
    moe.math.renormalize = config["norm_topk_prob"].flag_or(true);
    moe.math.scale = static_cast<float>(config["routed_scaling_factor"].number_or(1));
    moe.shared = builder.mlp({"mlp.shared_experts", "mlp.shared_expert"},
                             int64_t{width} * config["n_shared_experts"].size_or(1));
    builder.add_block("post_attention_layernorm", moe);
  }
  return builder.finish();
}

}  // namespace nibble
