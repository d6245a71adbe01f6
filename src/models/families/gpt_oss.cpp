#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_gpt_oss(const Config& stored) {
  const Config config =
      with_defaults(stored, R"({"max_position_embeddings": 131072, "head_dim": 64, "sliding_window": 128,
      "rms_norm_eps": 1e-5, "rope_theta": 150000, "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
      "original_max_position_embeddings": 4096}})");
  for (const auto& [key, value] : {std::pair("swiglu_limit", kSwishLimit), std::pair("swiglu_alpha", kSwishSlope)}) {
    if (static_cast<float>(config[key].number_or(value)) != value) {
      config[key].refuse("nibble implements only the published value");
    }
  }
  const bool bias = config["attention_bias"].flag_or(true);
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    AttentionSpec attention =
        builder.attention({.layer_type = builder.layer_type(n % 2 == 0), .qkv_bias = bias, .output_bias = bias});
    attention.sinks = builder.vector({"self_attn.sinks"}, attention.math.q_heads);
    builder.add_block("input_layernorm", attention);
    MoeSpec moe = builder.moe({"mlp.router"}, ModuleClass::bare_router,
                              {.modules = {"mlp.experts", "mlp.experts.experts"},
                               .width = config["intermediate_size"].size(),
                               .inputs_first = true,
                               .interleaved = true,
                               .bias = true});
    moe.math.renormalize = true;
    moe.experts.activation = Activation::clamped_swish;
    builder.add_block("post_attention_layernorm", moe);
  }
  return builder.finish();
}

}  // namespace nibble
