#include "models/families.h"
#include "models/spec_builder.h"

#include <cmath>

namespace nibble {

ModelSpec describe_gemma2(const Config& stored) {
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 8192, "num_key_value_heads": 4,
      "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 4096,
      "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50, "final_logit_softcapping": 30})");
  if (config["use_bidirectional_attention"].flag_or(false)) {
    config["use_bidirectional_attention"].refuse("nibble serves only causal models");
  }
  const bool bias = config["attention_bias"].flag_or(false);
  SpecBuilder builder(config, 1);
  builder.spec().decoder.embedding_scale = std::sqrt(static_cast<float>(builder.spec().decoder.hidden));
  builder.spec().decoder.logit_cap = static_cast<float>(config["final_logit_softcapping"].positive_or(0));
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    AttentionSpec attention =
        builder.attention({.layer_type = builder.layer_type(n % 2 == 0), .qkv_bias = bias, .output_bias = bias});
    attention.math.score_scale = static_cast<float>(1 / std::sqrt(config["query_pre_attn_scalar"].positive()));
    attention.math.score_cap = static_cast<float>(config["attn_logit_softcapping"].positive_or(0));
    builder.add_block("input_layernorm", attention, "post_attention_layernorm");
    builder.add_block("pre_feedforward_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()),
                      "post_feedforward_layernorm");
  }
  return builder.finish();
}

}  // namespace nibble
