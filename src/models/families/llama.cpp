#include "models/families.h"
#include "models/spec_builder.h"

namespace nibble {

DecoderSpec describe_llama(const Config& config) {
  SpecBuilder builder(with_defaults(config, R"({"max_position_embeddings": 2048})"));
  const bool bias = config["attention_bias"].flag_or(false);
  for (int n = 0; n < builder.layers(); ++n) {
    LayerSpec& layer = builder.add_layer();
    layer.attention = builder.attention({.qkv_bias = bias, .output_bias = bias});
    layer.mlp = builder.mlp({"mlp"}, config["intermediate_size"].size(), config["mlp_bias"].flag_or(false));
  }
  return builder.finish();
}

}  // namespace nibble
