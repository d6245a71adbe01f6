#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

DecoderSpec describe_glm4_moe(const Config& stored) {
  const Config config = with_defaults(
      stored, R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5})");
  if (config["topk_group"].size_or(1) < config["n_group"].size_or(1)) {
    config["n_group"].refuse("nibble does not route by groups of experts");
  }
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    LayerSpec& layer = builder.add_layer();
    layer.attention = builder.attention(
        {.head_norms = config["use_qk_norm"].flag_or(false), .qkv_bias = config["attention_bias"].flag_or(false)});
    if (n < config["first_k_dense_replace"].integer_or(1)) {
      layer.mlp = builder.mlp({"mlp"}, config["intermediate_size"].size());
      continue;
    }
    const int width = config["moe_intermediate_size"].size();
    layer.moe = builder.moe({"mlp.gate"}, ModuleClass::bare_router, {.modules = {"mlp.experts"}, .width = width});
    layer.moe->selection_bias = builder.vector({"mlp.gate.e_score_correction_bias"}, layer.moe->math.experts);
    layer.moe->math.score = RouterScore::sigmoid;
    layer.moe->math.renormalize = config["norm_topk_prob"].flag_or(true);
    layer.moe->math.scale = static_cast<float>(config["routed_scaling_factor"].number_or(1));
    layer.mlp = builder.mlp({"mlp.shared_experts"}, int64_t{width} * config["n_shared_experts"].size_or(1));
  }
  return builder.finish();
}

}  // namespace nibble
