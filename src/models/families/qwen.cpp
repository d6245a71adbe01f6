#include "models/families.h"
#include "models/spec_builder.h"

#include <algorithm>

namespace nibble {

namespace {

Config with_qwen_defaults(const Config& config) {
  return with_defaults(config,
                       R"({"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28})");
}

bool uses_window(const Config& config) {
  return config["use_sliding_window"].flag_or(false) && config["sliding_window"];
}

ModelSpec describe_dense_qwen(const Config& config, AttentionOptions attention) {
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    attention.layer_type = builder.layer_type(uses_window(config) && n >= config["max_window_layers"].integer());
    builder.add_block("input_layernorm", builder.attention(attention));
    builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()));
  }
  return builder.finish();
}

AttentionOptions qwen3_attention(const Config& config) {
  const bool bias = config["attention_bias"].flag_or(false);
  return {.head_norms = true, .qkv_bias = bias, .output_bias = bias};
}

}  // namespace

ModelSpec describe_qwen2(const Config& config) {
  return describe_dense_qwen(with_qwen_defaults(config), {.qkv_bias = true});
}

ModelSpec describe_qwen3(const Config& config) {
  return describe_dense_qwen(with_defaults(with_qwen_defaults(config), R"({"head_dim": 128})"),
                             qwen3_attention(config));
}

ModelSpec describe_qwen3_moe(const Config& stored) {
  const Config config = with_qwen_defaults(stored);
  const std::vector<Config> dense_layers = config["mlp_only_layers"].items();
  AttentionOptions attention = qwen3_attention(config);
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    attention.layer_type = builder.layer_type(uses_window(config));
    builder.add_block("input_layernorm", builder.attention(attention));
    if (std::ranges::count(dense_layers, n, &Config::integer) != 0 ||
        (n + 1) % config["decoder_sparse_step"].size_or(1) != 0) {
      builder.add_block("post_attention_layernorm", builder.mlp({"mlp"}, config["intermediate_size"].size()));
      continue;
    }
    MoeSpec moe = builder.moe({"mlp.gate"}, ModuleClass::bare_router,
                              {.modules = {"mlp.experts"}, .width = config["moe_intermediate_size"].size()});
    moe.math.renormalize = config["norm_topk_prob"].flag_or(false);
    builder.add_block("post_attention_layernorm", moe);
  }
  return builder.finish();
}

}  // namespace nibble
