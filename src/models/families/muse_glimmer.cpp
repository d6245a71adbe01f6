#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_muse_glimmer(const Config& stored) {
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
      "post_norm_eps": 1e-8, "head_dim": 128, "num_key_value_heads": 2, "sliding_window": 2048,
      "final_logit_softcapping": 20, "qk_scale_factor": 3.87, "output_multiplier": 0.19611613513818404})");
  const auto post_epsilon = static_cast<float>(config["post_norm_eps"].positive());
  SpecBuilder builder(config, 1);
  StackSpec& decoder = builder.spec().decoder;
  decoder.embedding_norm = builder.weightless_norm();
  decoder.logit_cap = static_cast<float>(config["final_logit_softcapping"].positive_or(0));
  builder.spec().vectors[decoder.final_norm->weight].offset = 0;
  builder.scale_logits(static_cast<float>(config["output_multiplier"].positive()));
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    const bool local = (builder.layers() - 1 - n) % 4 != 0;
    AttentionSpec attention =
        builder.attention({.layer_type = builder.layer_type(local),
                           .gate = OutputGate::per_element,
                           .rotates = builder.layer_entry(config["layer_rope_theta"]).flag_or(local),
                           .gate_name = "gate_proj"});
    attention.q_norm = attention.k_norm = builder.weightless_norm();
    attention.math.sigmoid_gate = true;
    attention.math.score_scale *= static_cast<float>(config["qk_scale_factor"].positive());
    builder.add_block("input_layernorm", attention, "post_attention_layernorm").output_norm->epsilon = post_epsilon;
    const MlpSpec mlp = builder.mlp({"mlp"}, config["intermediate_size"].size());
    builder.add_block("pre_feedforward_layernorm", mlp, "post_feedforward_layernorm").output_norm->epsilon =
        post_epsilon;
  }
  return builder.finish();
}

}  // namespace nibble
