#include "base/error.h"
#include "models/drafters/parts.h"

namespace nibble {

ModelSpec describe_dflash(const DrafterSource& source) {
  const Config config = layer_config(source);
  const Config own = source.config["dflash_config"].is_object()
                         ? source.config["dflash_config"].filled_from(source.config)
                         : source.config;
  const bool laguna = config["model_type"].text_or("") == "laguna";
  if (laguna && config["gating"].text_or("per-head") != "per-head") config["gating"].refuse("it must be per-head");
  const Config causal = config["is_causal"].or_else(own["causal"]);
  const bool causal_in_windows = !own["sliding_window_non_causal"].flag_or(false);
  if (own["sample_from_anchor"].flag_or(false)) own["sample_from_anchor"].refuse("nibble does not implement that");
  const bool bias = config["attention_bias"].flag_or(false);
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    AttentionSpec attention = builder.attention({.layer_type = builder.layer_type(false),
                                                 .head_norms = true,
                                                 .qkv_bias = bias,
                                                 .fused = laguna,
                                                 .gate = laguna ? OutputGate::per_head : OutputGate::none});
    if (!causal.flag_or(attention.math.mask.span != 0 && causal_in_windows)) {
      attention.math.mask.kind = MaskKind::bidirectional;
    }
    builder.add_block("input_layernorm", attention);
    builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()));
  }

  ModelSpec spec = builder.finish();
  DrafterSpec& drafter = spec.drafter.emplace();
  const StackSpec& target = source.target.decoder;
  require_equal("number of layers", own["num_target_layers"].integer_or(std::ssize(target.layers)),
                std::ssize(target.layers));
  add_ends(spec, source);
  // Only the first spelling counts the layers' outputs.
  const Config taps =
      own.any_of({"target_layer_ids", "aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids"});
  add_taps(spec, source, taps, own["target_layer_ids"] ? 1 : 0);
  for (size_t tap = 0; tap < drafter.taps.size() && laguna; ++tap) {
    drafter.tap_norms.push_back(add_norm(spec, fmt::format("aux_hidden_norms.{}", tap), target.hidden));
  }
  drafter.state_norm = add_norm(spec, "hidden_norm", spec.decoder.hidden);
  drafter.context_passes_norm = laguna;
  drafter.usual_drafts = own["block_size"].size_or(1) - 1;
  const Config mask = own["mask_token_id"];
  if (mask.integer() < 0 || mask.integer() >= spec.vocab) mask.refuse("it must lie in the vocabulary");
  drafter.mask_token = static_cast<int>(mask.integer());
  return spec;
}

}  // namespace nibble
