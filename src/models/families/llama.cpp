#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_llama(const Config& stored) {
  // Wrappers such as LLaVA leave out every key that has its default value.
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 2048, "vocab_size": 32000,
      "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32})");
  SpecBuilder builder(config);
  const bool bias = config["attention_bias"].flag_or(false);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm", builder.attention({.qkv_bias = bias, .output_bias = bias}));
    builder.add_block("post_attention_layernorm",
                      builder.mlp({"mlp"}, config["intermediate_size"].size(), config["mlp_bias"].flag_or(false)));
  }
  return builder.finish();
}

}  // namespace nibble
