#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_phi3(const Config& stored) {
  const Config config = with_defaults(
      stored, R"({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5})");
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block(
        "input_layernorm",
        builder.attention({.layer_type = builder.layer_type(config["sliding_window"].is_number()), .fused = true}));
    builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()));
  }
  return builder.finish();
}

}  // namespace nibble
