#include "models/families.h"
#include "models/spec_builder.h"

#include <fmt/core.h>

namespace nibble {

ModelSpec describe_minimax_m2(const Config& stored) {
  Config config = with_defaults(stored, R"({"max_position_embeddings": 196608, "rope_theta": 5e6, "head_dim": 128,
      "num_key_value_heads": 8, "num_local_experts": 256, "num_experts_per_tok": 8})");
  const double share = config["rotary_dim"].positive_or(config["head_dim"].size()) / config["head_dim"].size();
  config = with_defaults(config, fmt::format(R"({{"partial_rotary_factor": {}}})", share));
  if (config["shared_intermediate_size"].integer_or(0) != 0) {
    config["shared_intermediate_size"].refuse("this family has no shared expert");
  }
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    AttentionSpec attention = builder.attention({});
    builder.norm_across_heads(attention);
    builder.add_block("input_layernorm", attention);
    MoeSpec moe = builder.moe(
        {"block_sparse_moe.gate", "mlp.gate"}, ModuleClass::bare_router,
        {.modules = {"block_sparse_moe.experts", "mlp.experts"}, .width = config["intermediate_size"].size()});
    builder.route_by_sigmoid(moe, {"block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"});
    builder.add_block("post_attention_layernorm", moe);
  }
  return builder.finish();
}

}  // namespace nibble
