#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_glm4(const Config& stored) {
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-7,
      "head_dim": 128, "num_key_value_heads": 2, "partial_rotary_factor": 0.5})");
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    AttentionSpec attention = builder.attention({.qkv_bias = config["attention_bias"].flag_or(true)});
    attention.math.rotary.adjacent = true;
    builder.add_block("input_layernorm", attention, "post_self_attn_layernorm");
    builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()),
                      "post_mlp_layernorm");
  }
  return builder.finish();
}

}  // namespace nibble
