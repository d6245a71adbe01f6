#include "base/error.h"
#include "checkpoint/text_config.h"
#include "models/drafters/parts.h"

namespace nibble {

// One layer of the model's own family: with full attention, and with experts if the model has any.
ModelSpec describe_mtp(const DrafterSource& source) {
  const std::string inner = text_config_key(source.config);
  const Config text = source.config[inner].or_else(source.config);
  const std::string& family = source.target.family;
  const bool qwen = family.starts_with("qwen3_5") || family == "qwen3_next";
  if (!qwen && !family.starts_with("glm4_moe") && family != "deepseek_v3" && family != "kimi_k2") {
    fail("nibble knows no MTP layers in a {} model. {}", family,
         family.starts_with("gemma4") ? "Name its assistant as the drafter's model" : "Use ngram, or name a drafter");
  }
  const std::string layer = fmt::format("layers.{}.", source.target.decoder.layers.size());
  if (!source.stores(qwen ? "mtp.fc." : layer + "eh_proj.")) {
    const Config declared = text.any_of({"mtp_num_hidden_layers", "num_nextn_predict_layers"});
    fail("this checkpoint has no MTP layer{}. Use ngram, or name the original checkpoint as the drafter's model",
         declared.integer_or(0) > 0 ? ": its config declares one, but the export dropped the weights" : "");
  }
  const Config one_layer = Config::parse(R"({"num_hidden_layers": 1, "layer_types": ["full_attention"],
      "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"], "mlp_only_layers": [], "decoder_sparse_step": 1})",
                                         "an MTP layer");
  ModelSpec spec = describe_model(source.config.overlaid(one_layer, inner));
  const int hidden = spec.decoder.hidden;
  require_equal("hidden size", hidden, source.target.decoder.hidden);
  require_equal("vocabulary", spec.vocab, source.target.vocab);
  require_equal("number of layers", text["num_hidden_layers"].size(), std::ssize(source.target.decoder.layers));
  if (spec.family != family) fail("it is a {} model, and this is a {} one", spec.family, family);
  spec.shares_files = true;
  spec.head_may_be_tied = false;
  spec.matrices[spec.decoder.embedding].copies = 0;
  if (qwen) {
    spec.prefix = source.stores("model.mtp.") ? "model.mtp." : "mtp.";
  } else {
    rename_weights(spec, "layers.0.", layer);
    rename_weights(spec, "norm.", layer + "shared_head.norm.");
  }
  spec.drafter = {.token_norm = add_norm(spec, qwen ? "pre_fc_norm_embedding" : layer + "enorm", hidden),
                  .state_norm = add_norm(spec, qwen ? "pre_fc_norm_hidden" : layer + "hnorm", hidden),
                  .input_projection = add_matrix(spec, qwen ? "fc" : layer + "eh_proj", hidden, int64_t{2} * hidden)};
  return spec;
}

}  // namespace nibble
