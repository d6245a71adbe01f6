#include <cmath>

#include "models/families.h"
#include "models/towers/tower_builder.h"

namespace nibble {
namespace {

constexpr int kMaxSoftTokens = 4096;

void read_gemma4_rules(TowerBuilder& builder, const TowerSource& source, const Config& vision) {
  TowerSpec& tower = builder.tower();
  const Config pooling = vision["pooling_kernel_size"];
  if (pooling.size() < 2) pooling.refuse("it must be at least 2");
  ImageRules& rules = builder.read_processor(Sizing::token_budget, ResizeFilter::cubic, pooling.size());
  const Config tokens = builder.setting("max_soft_tokens");
  rules.max_pixels =
      int64_t{tokens ? size_up_to(tokens, kMaxSoftTokens) : 280} * rules.token_side() * rules.token_side();
  rules.max_pixels_chosen = static_cast<bool>(source.overrides["max_soft_tokens"]);
  tower.table_side = vision["position_embedding_size"].size();
  rules.side = tower.table_side * rules.patch;
  rules.placeholder = rules.token = "<|image|>";
  rules.before = "<|image>";
  rules.after = "<image|>";
  // The model itself reads 2x - 1.
  for (float& scale : tower.pixel_scales) scale *= 2;
  for (float& offset : tower.pixel_offsets) offset = 2 * offset - 1;

  const Config text = source.model["text_config"];
  tower.whole_in_sliding_layers = text["use_bidirectional_attention"].json() == "\"vision\"";
  tower.filler_token = static_cast<int>(text["pad_token_id"].integer_or(0));
}

void add_layer(TowerBuilder& builder, const Config& vision) {
  builder.add_layer();
  const auto linear = [&](const std::string& module, int64_t rows, int64_t cols) {
    const MatrixId id = builder.linear(module + ".linear", rows, cols, false);
    if (!vision["use_clipped_linears"].flag_or(false)) return id;
    const auto bound = [&](const char* name) { return builder.vector({module + name}, 1); };
    builder.tower().clips.push_back(
        {id, bound(".input_min"), bound(".input_max"), bound(".output_min"), bound(".output_max")});
    return id;
  };
  const int width = builder.width();
  AttentionSpec attention = builder.unmasked_attention(vision["rope_parameters"]["rope_theta"].positive_or(100));
  AttentionMath& math = attention.math;
  math.rotary.partner_offset /= 2;
  math.score_scale = 1;
  attention.q = linear("self_attn.q_proj", math.q_width(), width);
  attention.k = linear("self_attn.k_proj", math.k_width(), width);
  attention.v = linear("self_attn.v_proj", math.v_width(), width);
  attention.output = linear("self_attn.o_proj", width, math.output_width());
  attention.q_norm = builder.norm("self_attn.q_norm", math.head_dim);
  attention.k_norm = builder.norm("self_attn.k_norm", math.head_dim);
  attention.v_norm = builder.weightless_norm();
  builder.add_block("input_layernorm", attention, "post_attention_layernorm");

  const int inner = vision["intermediate_size"].size();
  const MlpSpec mlp{linear("mlp.gate_proj", inner, width), linear("mlp.up_proj", inner, width),
                    linear("mlp.down_proj", width, inner), builder.activation()};
  builder.add_block("pre_feedforward_layernorm", mlp, "post_feedforward_layernorm");
}

}  // namespace

ModelSpec describe_gemma4_tower(const TowerSource& source) {
  const Config vision = with_defaults(source.model["vision_config"], R"({"hidden_size": 768, "intermediate_size": 3072,
      "num_hidden_layers": 16, "num_attention_heads": 12, "head_dim": 64, "patch_size": 16, "pooling_kernel_size": 3,
      "position_embedding_size": 10240, "hidden_activation": "gelu_pytorch_tanh"})");
  const std::string at = source.find_prefix("patch_embedder.", "model.vision_tower.");
  TowerBuilder builder(source, vision, at, "encoder.layers.");
  read_gemma4_rules(builder, source, vision);
  TowerSpec& tower = builder.tower();
  const int width = builder.width();
  tower.channel_last = true;
  builder.embed_patches("patch_embedder.input_proj", false);
  tower.positions = PatchPositions::by_axis;
  tower.position_table = builder.table("patch_embedder.position_embedding_table", int64_t{2} * tower.table_side);

  tower.pooling_factor =
      std::sqrt(static_cast<float>(width)) / static_cast<float>(tower.images.merge * tower.images.merge);
  if (vision["standardize"].flag_or(false)) {
    tower.pooled_mean = builder.vector({at + "std_bias"}, width);
    tower.pooled_scale = builder.vector({at + "std_scale"}, width);
  }
  builder.spec().decoder.final_norm = builder.weightless_norm();
  const std::string projection = "embed_vision.embedding_projection";
  tower.projector = {
      {builder.matrix(source.find_prefix(projection, "model.") + projection, source.decoder_hidden, width)}};
  for (int n = 0; n < builder.layers(); ++n) add_layer(builder, vision);
  return builder.finish();
}

}  // namespace nibble
