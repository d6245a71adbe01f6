#include "models/families.h"
#include "models/spec_builder.h"

#include <algorithm>

namespace nibble {

namespace {

OutputGate gate_of(const Config& gating) {
  if (!gating.is_text()) return gating.flag_or(true) ? OutputGate::per_head : OutputGate::none;
  if (gating.text() == "per-head") return OutputGate::per_head;
  if (gating.text() == "per-element") return OutputGate::per_element;
  gating.refuse("it must be true, per-head or per-element");
}

MoeSpec routed_experts(SpecBuilder& builder, const Config& config) {
  MoeSpec moe = builder.moe({"mlp.gate"}, ModuleClass::bare_router,
                            {.modules = {"mlp.experts"}, .width = config["moe_intermediate_size"].size()});
  moe.selection_bias =
      builder.vector({"mlp.experts.e_score_correction_bias", "mlp.gate.e_score_correction_bias"}, moe.math.experts);
  moe.math.score = RouterScore::sigmoid;
  moe.math.renormalize = true;
  moe.math.logit_cap = std::max(0.0F, static_cast<float>(config["moe_router_logit_softcapping"].number_or(0)));
  moe.math.scale = static_cast<float>(config["moe_routed_scaling_factor"].number_or(1));
  return moe;
}

}  // namespace

ModelSpec describe_laguna(const Config& stored) {
  Config config = with_defaults(stored, R"({"max_position_embeddings": 131072, "head_dim": 128,
      "num_key_value_heads": 8, "sliding_window": 512})");
  if (!config.any_of({"rope_scaling", "rope_theta"})) {
    config = with_defaults(config, R"({"rope_parameters": {
        "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1}}})");
  }
  for (const std::string_view key : {"moe_apply_router_weight_on_input", "swa_attention_sink_enabled"}) {
    if (config[key].flag_or(false)) config[key].refuse("nibble does not implement that for Laguna");
  }
  const bool bias = config["attention_bias"].flag_or(false);
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    AttentionOptions attention{.layer_type = builder.layer_type(false),
                               .q_heads = builder.layer_entry(config["num_attention_heads_per_layer"]).size_or(0),
                               .head_norms = true,
                               .qkv_bias = bias,
                               .output_bias = bias,
                               .gate = gate_of(config["gating"])};
    if (attention.layer_type == kSlidingAttention && config["swa_rope_parameters"]) {
      attention.rope = config["swa_rope_parameters"];
    }
    builder.add_block("input_layernorm", builder.attention(attention));

    const Config listed = config["mlp_only_layers"];
    const bool dense = listed ? std::ranges::count(listed.items(), n, &Config::integer) != 0 : n == 0;
    if (builder.layer_entry(config["mlp_layer_types"]).text_or(dense ? "dense" : "sparse") == "dense") {
      builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()));
    } else {
      MoeSpec moe = routed_experts(builder, config);
      moe.shared =
          builder.mlp({"mlp.shared_expert", "mlp.shared_experts"}, config["shared_expert_intermediate_size"].size());
      builder.add_block("post_attention_layernorm", moe);
    }
  }
  return builder.finish();
}

}  // namespace nibble
