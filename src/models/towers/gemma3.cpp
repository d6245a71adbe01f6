#include <cmath>

#include "models/families.h"
#include "models/towers/tower_builder.h"

namespace nibble {

// SigLIP.
ModelSpec describe_gemma3_tower(const TowerSource& source) {
  const Config vision = with_defaults(source.model["vision_config"], R"({"hidden_size": 768, "intermediate_size": 3072,
      "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 224, "patch_size": 16,
      "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6})");
  const std::string at = source.find_prefix("embeddings.patch_embedding.", "vision_tower.vision_model.");
  TowerBuilder builder(source, vision, at, "encoder.layers.");
  TowerSpec& tower = builder.tower();
  const Config scans = builder.setting("do_pan_and_scan");
  if (scans.flag_or(false)) scans.refuse("nibble does not implement it");

  const int patches = vision["image_size"].size() / vision["patch_size"].size();
  const int tokens = source.model["mm_tokens_per_image"].size_or(256);
  const int merge = patches / static_cast<int>(std::sqrt(tokens));
  if (int64_t{tokens} * merge * merge != int64_t{patches} * patches) {
    source.model["mm_tokens_per_image"].refuse("the patches must make so many equal squares");
  }
  ImageRules& rules = builder.read_processor(Sizing::square, ResizeFilter::triangle, merge);
  builder.read_side();
  rules.placeholder = "<start_of_image>";
  rules.before = "\n\n<start_of_image>";
  rules.token = "<image_soft_token>";
  rules.after = "<end_of_image>\n\n";
  tower.whole_in_sliding_layers = tower.whole_in_full_layers = true;

  const auto epsilon = static_cast<float>(vision["layer_norm_eps"].positive());
  builder.embed_patches("embeddings.patch_embedding", true);
  tower.position_table = builder.table("embeddings.position_embedding.weight", int64_t{patches} * patches);
  tower.last_norm = builder.layer_norm(at + "post_layernorm", epsilon);
  builder.set_aside(at + "head.", "SigLIP's own pooling head");
  builder.set_aside(at + "embeddings.position_ids", "a list of indices, which follows from the config");

  ModelSpec& spec = builder.spec();
  const std::string projector = source.find_prefix("mm_soft_emb_norm.", "multi_modal_projector.");
  tower.pooling_factor = 1 / static_cast<float>(merge * merge);
  spec.decoder.final_norm = {builder.norm(projector + "mm_soft_emb_norm").weight, epsilon};
  spec.vectors.back().offset = 1;
  tower.projector = {{builder.matrix(projector + "mm_input_projection", source.decoder_hidden, builder.width())}};
  spec.matrices.back().places.front().shape.inputs_first = true;

  builder.add_plain_layers(
      {"layer_norm1", "self_attn", false, "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2"},
      builder.unmasked_attention(), epsilon);
  return builder.finish();
}

}  // namespace nibble
