#include "models/families.h"
#include "models/towers/tower_builder.h"

namespace nibble {

ModelSpec describe_llama4_tower(const TowerSource& source) {
  constexpr int kMaxTiles = 64;
  constexpr float kEpsilon = 1e-5F;  // whatever norm_eps says
  const Config vision = with_defaults(source.model["vision_config"], R"({"hidden_size": 768, "intermediate_size": 5632,
      "num_hidden_layers": 34, "num_attention_heads": 16, "image_size": 448, "patch_size": 14, "hidden_act": "gelu",
      "pixel_shuffle_ratio": 0.5, "projector_input_dim": 4096, "projector_output_dim": 4096})");
  if (vision["pixel_shuffle_ratio"].number() != 0.5) vision["pixel_shuffle_ratio"].refuse("nibble implements only 0.5");
  const std::string at = source.find_prefix("positional_embedding_vlm", "vision_model.");
  TowerBuilder builder(source, vision, at, "model.layers.");
  TowerSpec& tower = builder.tower();
  ImageRules& rules = builder.read_processor(Sizing::tiles, ResizeFilter::triangle, 2);
  builder.read_side();
  rules.max_tiles = builder.setting("max_patches") ? size_up_to(builder.setting("max_patches"), kMaxTiles) : 16;
  rules.fills_canvas = builder.setting("resize_to_max_canvas").flag_or(false);
  rules.placeholder = rules.before_whole = "<|image|>";
  rules.before = "<|image_start|>";
  rules.token = "<|patch|>";
  rules.after = "<|image_end|>";
  rules.after_tile = "<|tile_x_separator|>";
  rules.after_row = "<|tile_y_separator|>";

  const int64_t patches = rules.side / rules.patch;
  builder.embed_patches("patch_embedding.linear", false);
  tower.position_table = builder.table("positional_embedding_vlm", patches * patches + 1);
  tower.class_embedding = builder.table("class_embedding", 1);
  tower.first_coordinate = 1;
  tower.first_norm = builder.layer_norm(at + "layernorm_pre", kEpsilon);
  tower.last_norm = builder.layer_norm(at + "layernorm_post", kEpsilon);

  const int inner = vision["projector_input_dim"].size();
  const int outer = vision["projector_output_dim"].size();
  const std::string last = "multi_modal_projector.linear_1";
  tower.projector = {
      {builder.matrix(at + "vision_adapter.mlp.fc1", inner, int64_t{4} * builder.width()), Activation::gelu},
      {builder.matrix(at + "vision_adapter.mlp.fc2", outer, inner), Activation::gelu},
      {builder.matrix(source.find_prefix(last, "") + last, source.decoder_hidden, outer)}};

  AttentionSpec attention = builder.unmasked_attention(
      vision["rope_parameters"]["rope_theta"].or_else(vision["rope_theta"]).positive_or(1e4));
  attention.math.rotary.adjacent = true;
  builder.add_plain_layers(
      {"input_layernorm", "self_attn", false, "self_attn.o_proj", "post_attention_layernorm", "mlp.fc1", "mlp.fc2"},
      attention, kEpsilon);
  return builder.finish();
}

}  // namespace nibble
