#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

ModelSpec describe_mixtral(const Config& stored) {
  const Config config =
      with_defaults(stored, R"({"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
      "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2})");
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    builder.add_block("input_layernorm",
                      builder.attention({.layer_type = builder.layer_type(config["sliding_window"].is_number())}));
    MoeSpec moe = builder.moe(
        {"block_sparse_moe.gate", "mlp.gate"}, ModuleClass::bare_router,
        {.modules = {"block_sparse_moe.experts", "mlp.experts"}, .width = config["intermediate_size"].size()});
    moe.math.renormalize = true;
    builder.add_block("post_attention_layernorm", moe);
  }
  return builder.finish();
}

}  // namespace nibble
