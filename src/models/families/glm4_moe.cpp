#include "models/families.h"
#include "models/families/deepseek.h"

namespace nibble {

ModelSpec describe_glm4_moe(const Config& stored) {
  const Config config = with_defaults(
      stored, R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5})");
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm", builder.attention({.head_norms = config["use_qk_norm"].flag_or(false),
                                                            .qkv_bias = config["attention_bias"].flag_or(false)}));
    builder.add_block("post_attention_layernorm", deepseek_mlp(builder, config, n));
  }
  return builder.finish();
}

}  // namespace nibble
