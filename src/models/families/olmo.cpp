#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

namespace {

// Its norms come after the branches.
ModelSpec describe_olmo(const Config& stored, bool has_windows) {
  const Config config = with_defaults(stored, R"({"max_position_embeddings": 2048, "rms_norm_eps": 1e-5})");
  const bool bias = config["attention_bias"].flag_or(false);
  SpecBuilder builder(config);
  for (int n = 0; n < builder.layers(); ++n) {
    builder.add_layer();
    AttentionOptions options{
        .layer_type = builder.layer_type(has_windows && (n + 1) % 4 != 0), .qkv_bias = bias, .output_bias = bias};
    // Only full attention is scaled.
    if (options.layer_type == kSlidingAttention) options.rope = config["rope_parameters"][kSlidingAttention];
    AttentionSpec attention = builder.attention(options);
    builder.norm_across_heads(attention);
    builder.add_block("", attention, "post_attention_layernorm");
    builder.add_block("", builder.mlp({"mlp"}, config["intermediate_size"].size()), "post_feedforward_layernorm");
  }
  return builder.finish();
}

}  // namespace

ModelSpec describe_olmo2(const Config& config) { return describe_olmo(config, false); }

ModelSpec describe_olmo3(const Config& config) {
  return describe_olmo(with_defaults(config, R"({"rope_theta": 5e5, "sliding_window": 4096})"), true);
}

}  // namespace nibble
