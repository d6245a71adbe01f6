#include "models/families.h"
#include "models/recurrent.h"

#include <fmt/core.h>

#include <map>

namespace nibble {

namespace {

// A letter for each layer: Mamba, * for attention, Experts, or - for an MLP.
std::string layer_pattern(const Config& config) {
  static const std::map<std::string, char> kLetters = {{"mamba", 'M'},     {"linear_attention", 'M'},
                                                       {"attention", '*'}, {"full_attention", '*'},
                                                       {"moe", 'E'},       {"mlp", '-'}};
  std::string pattern;
  for (const Config& type : config.any_of({"layers_block_type", "layer_types"}).items()) {
    if (!kLetters.contains(type.text())) type.refuse("this family has only mamba, attention, moe and mlp");
    pattern += kLetters.at(type.text());
  }
  if (!pattern.empty()) return pattern;
  const Config letters = config["hybrid_override_pattern"];
  if (letters.text().find_first_not_of("M*E-") != std::string::npos) letters.refuse("it may hold only M, *, E and -");
  return letters.text();
}

MlpSpec squared_relu(MlpSpec mlp) {
  mlp.activation = Activation::relu;
  return mlp;
}

MoeSpec nemotron_experts(SpecBuilder& builder, const Config& config) {
  const int hidden = builder.spec().decoder.hidden;
  const int latent = config["moe_latent_size"].size_or(0);
  MoeSpec moe =
      builder.moe({"mixer.gate"}, ModuleClass::bare_router,
                  {.modules = {"mixer.experts"}, .width = config["moe_intermediate_size"].size(), .inputs = latent});
  builder.route_by_sigmoid(moe, {"mixer.gate.e_score_correction_bias"});
  moe.experts = squared_relu(moe.experts);
  moe.shared =
      squared_relu(builder.mlp({"mixer.shared_experts"}, config["moe_shared_expert_intermediate_size"].size()));
  if (latent == 0) return moe;
  moe.to_latent = builder.matrix("mixer.fc1_latent_proj", latent, hidden);
  moe.from_latent = builder.matrix("mixer.fc2_latent_proj", hidden, latent);
  builder.spec().matrices[moe.to_latent].role = "experts.fc1_latent_proj";
  builder.spec().matrices[moe.from_latent].role = "experts.fc2_latent_proj";
  builder.spec().matrices[moe.from_latent].refuses_bias = true;
  return moe;
}

Body mixer(SpecBuilder& builder, const Config& config, char letter) {
  if (letter == 'E') return nemotron_experts(builder, config);
  if (letter == '-') return squared_relu(builder.mlp({"mixer"}, config["intermediate_size"].size()));
  if (letter == '*') {
    return builder.attention({.head_dim = config.any_of({"head_dim", "attention_head_dim"}).size_or(128),
                              .rotates = false,
                              .module = "mixer"});
  }
  return mamba2(builder, "mixer",
                {config["mamba_num_heads"], config["mamba_head_dim"], config.any_of({"mamba_n_groups", "n_groups"}),
                 config["ssm_state_size"], config.any_of({"mamba_d_conv", "conv_kernel"}),
                 config.any_of({"mamba_dt_limit", "time_step_limit"}),
                 config.any_of({"mamba_conv_bias", "use_conv_bias"}).flag_or(true)});
}

}  // namespace

ModelSpec describe_nemotron_h(const Config& stored) {
  for (const auto& [key, value] : {std::pair("mlp_hidden_act", "relu2"), std::pair("mamba_hidden_act", "silu")}) {
    if (stored[key].text_or(value) != value) stored[key].refuse(fmt::format("nibble implements only {}", value));
  }
  const std::string pattern = layer_pattern(stored);
  const std::string derived = fmt::format(R"({{"num_hidden_layers": {}, "rms_norm_eps": {}}})", pattern.size(),
                                          stored["layer_norm_epsilon"].positive_or(1e-5));
  const Config config = with_defaults(stored.overlaid(Config::parse(derived, "the layers' pattern"), ""),
                                      R"({"max_position_embeddings": 4096, "num_key_value_heads": 8, "n_groups": 8,
      "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "conv_kernel": 4})");
  SpecBuilder builder(config);
  builder.name_mlps({.gate = ""});
  ModelSpec& spec = builder.spec();
  std::vector<Place>& tables = spec.matrices[spec.decoder.embedding].places;
  tables.insert(tables.begin(), {"embeddings", tables.front().shape});
  spec.vectors[spec.decoder.final_norm->weight].names = {"norm_f.weight"};
  for (const char letter : pattern) {
    builder.add_layer();
    builder.add_block("norm", mixer(builder, config, letter));
  }
  return builder.finish();
}

}  // namespace nibble
