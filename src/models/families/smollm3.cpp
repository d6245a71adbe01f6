#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_smollm3(const Config& stored) {
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 32768, "num_key_value_heads": 4,
      "tie_word_embeddings": true, "rope_theta": 2e6, "no_rope_layer_interval": 4})");
  const bool bias = config["attention_bias"].flag_or(false);
  const bool has_windows = config["use_sliding_window"].flag_or(false) && config["sliding_window"];
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    // In no_rope_layers, 1 means that the layer does use RoPE.
    const bool rotates =
        builder.layer_entry(config["no_rope_layers"]).flag_or((n + 1) % config["no_rope_layer_interval"].size() != 0);
    builder.add_block("input_layernorm", builder.attention({.layer_type = builder.layer_type(has_windows && !rotates),
                                                            .qkv_bias = bias,
                                                            .output_bias = bias,
                                                            .rotates = rotates}));
    builder.add_block("post_attention_layernorm",
                      builder.mlp({"mlp"}, config["intermediate_size"].size(), config["mlp_bias"].flag_or(false)));
  }
  return builder.finish();
}

}  // namespace nibble
