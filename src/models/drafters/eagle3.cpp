#include "base/error.h"
#include "models/drafters/parts.h"

namespace nibble {

ModelSpec describe_eagle3(const DrafterSource& source) {
  const Config config = layer_config(source);
  const Config own = source.config["eagle_config"].is_object()
                         ? source.config["eagle_config"].filled_from(source.config)
                         : source.config;
  if (config["num_hidden_layers"].size() != 1) config["num_hidden_layers"].refuse("nibble runs EAGLE-3 with one layer");
  if (!own["use_aux_hidden_state"].flag_or(true)) {
    own["use_aux_hidden_state"].refuse("nibble runs EAGLE-3 only with it");
  }
  SpecBuilder builder(config);
  DrafterSpec& drafter = builder.spec().drafter.emplace();
  const int hidden = builder.spec().decoder.hidden;
  const bool bias = config["attention_bias"].flag_or(false);
  builder.add_layer();
  drafter.token_norm = builder.norm("input_layernorm");
  drafter.state_norm = builder.norm("hidden_norm");
  builder.add_block("", builder.attention({.layer_type = builder.layer_type(false),
                                           .inputs = 2 * hidden,
                                           .head_norms = source.stores("q_norm."),
                                           .qkv_bias = bias}));
  builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()));
  drafter.normed_residual = own["norm_before_residual"].flag_or(static_cast<bool>(own["speculators_model_type"]));
  drafter.normed_output = own["norm_output"].flag_or(false);

  ModelSpec spec = builder.finish();
  if (source.stores("midlayer.")) rename_weights(spec, "layers.0.", "midlayer.");
  add_ends(spec, source);
  const int64_t layers = std::ssize(source.target.decoder.layers);
  const Config usual =
      Config::parse(fmt::format(R"({{"taps": [2, {}, {}]}})", layers / 2, layers - 3), "EAGLE-3's defaults");
  add_taps(spec, source, own["eagle_aux_hidden_state_layer_ids"].or_else(usual["taps"]));
  const int64_t tap_width = source.target.decoder.hidden;
  const int64_t taps = std::ssize(spec.drafter->taps);
  if (own["norm_before_fc"].flag_or(false)) spec.drafter->taps_norm = add_norm(spec, "input_norm", taps * tap_width);
  for (int tap = 0; tap < taps && own["fc_norm"].flag_or(false); ++tap) {
    spec.drafter->tap_norms.push_back(add_norm(spec, fmt::format("fc_norm.{}", tap), tap_width));
  }
  return spec;
}

}  // namespace nibble
