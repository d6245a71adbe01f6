#include "models/families.h"
#include "models/spec_builder.h"

#include <fmt/core.h>

#include <cmath>

namespace nibble {
namespace {

// What Gemma 2 and Gemma 3 differ in.
struct GemmaAttention {
  int period = 0;  // of the layers with full attention
  bool head_norms = false;
  std::optional<Config> local_rope;
  float score_cap = 0;
};

ModelSpec describe_gemma(const Config& config, const GemmaAttention& kind) {
  if (config["use_bidirectional_attention"].flag_or(false)) {
    config["use_bidirectional_attention"].refuse("nibble serves only causal models");
  }
  const bool bias = config["attention_bias"].flag_or(false);
  SpecBuilder builder(config, 1);
  builder.spec().decoder.embedding_scale = std::sqrt(static_cast<float>(builder.spec().decoder.hidden));
  builder.spec().decoder.logit_cap = static_cast<float>(config["final_logit_softcapping"].positive_or(0));
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    AttentionOptions options{.layer_type = builder.layer_type((n + 1) % kind.period != 0),
                             .head_norms = kind.head_norms,
                             .qkv_bias = bias,
                             .output_bias = bias};
    if (options.layer_type == kSlidingAttention) options.rope = kind.local_rope;
    AttentionSpec attention = builder.attention(options);
    attention.math.score_scale = static_cast<float>(1 / std::sqrt(config["query_pre_attn_scalar"].positive()));
    attention.math.score_cap = kind.score_cap;
    builder.add_block("input_layernorm", attention, "post_attention_layernorm");
    builder.add_block("pre_feedforward_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()),
                      "post_feedforward_layernorm");
  }
  return builder.finish();
}

}  // namespace

ModelSpec describe_gemma2(const Config& stored) {
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 8192, "num_key_value_heads": 4,
      "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "sliding_window": 4096,
      "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50, "final_logit_softcapping": 30})");
  return describe_gemma(
      config, {.period = 2, .score_cap = static_cast<float>(config["attn_logit_softcapping"].positive_or(0))});
}

ModelSpec describe_gemma3(const Config& stored) {
  // Published configs leave out every key that has its default value.
  const Config config = with_defaults(stored, R"({"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
      "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
      "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072, "tie_word_embeddings": true,
      "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_theta": 1e6})");
  const Config local_rope = config["rope_parameters"][kSlidingAttention].or_else(Config::parse(
      fmt::format(R"({{"rope_theta": {}}})", config["rope_local_base_freq"].positive_or(1e4)), "rope_local_base_freq"));
  ModelSpec spec =
      describe_gemma(config, {.period = config.any_of({"sliding_window_pattern", "_sliding_window_pattern"}).size_or(6),
                              .head_norms = true,
                              .local_rope = local_rope});
  // Unlike other families, it counts its linear factor in max_position_embeddings already.
  if (rope_parameters(config, kFullAttention).any_of({"rope_type", "type"}).text_or("") == "linear") {
    spec.max_context = spec.default_context = config["max_position_embeddings"].size();
  }
  return spec;
}

}  // namespace nibble
