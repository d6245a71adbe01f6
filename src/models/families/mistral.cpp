#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

namespace {

ModelSpec describe_dense_mistral(const Config& config, double temperature_gain) {
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    AttentionSpec attention =
        builder.attention({.layer_type = builder.layer_type(config["sliding_window"].is_number())});
    if (temperature_gain != 0) {
      attention.math.temperature_gain = static_cast<float>(temperature_gain);
      attention.math.temperature_period =
          rope_parameters(config, kFullAttention)["original_max_position_embeddings"].size();
    }
    builder.add_block("input_layernorm", attention);
    builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()));
  }
  return builder.finish();
}

}  // namespace

ModelSpec describe_mistral(const Config& stored) {
  return describe_dense_mistral(with_defaults(stored, R"({"max_position_embeddings": 131072, "num_key_value_heads": 8,
      "sliding_window": 4096, "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
      "num_hidden_layers": 32, "num_attention_heads": 32})"),
                                0);
}

ModelSpec describe_ministral3(const Config& stored) {
  Config config = with_defaults(stored, R"({"max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "head_dim": 128,
      "num_key_value_heads": 8})");
  if (!config["rope_scaling"]) {
    config = with_defaults(config, R"({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
        "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})");
  }
  return describe_dense_mistral(config, rope_parameters(config, kFullAttention)["llama_4_scaling_beta"].number_or(0));
}

}  // namespace nibble
