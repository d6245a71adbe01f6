#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_mistral(const Config& stored) {
  const Config config =
      with_defaults(stored, R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096,
      "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
      "num_attention_heads": 32})");
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm",
                      builder.attention({.layer_type = builder.layer_type(config["sliding_window"].is_number())}));
    builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()));
  }
  return builder.finish();
}

}  // namespace nibble
