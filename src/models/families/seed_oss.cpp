#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_seed_oss(const Config& stored) {
  const Config config =
      with_defaults(stored, R"({"max_position_embeddings": 524288, "head_dim": 128, "num_key_value_heads": 8})");
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm",
                      builder.attention({.qkv_bias = config["attention_bias"].flag_or(true),
                                         .output_bias = config["attention_out_bias"].flag_or(false)}));
    builder.add_block("post_attention_layernorm",
                      builder.mlp({"mlp"}, config["intermediate_size"].size(), config["mlp_bias"].flag_or(false)));
  }
  return builder.finish();
}

}  // namespace nibble
