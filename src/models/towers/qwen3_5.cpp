#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "models/families.h"
#include "models/towers/tower_builder.h"

namespace nibble {
namespace {

// Its "edges" are areas.
void read_qwen3_5_rules(TowerBuilder& builder, const TowerSource& source, const Config& merge) {
  constexpr int64_t kMaxPixels = int64_t{kMaxImageSide} * kMaxImageSide;
  if (merge.size() < 2) merge.refuse("it must be at least 2");
  ImageRules& rules = builder.read_processor(Sizing::area, ResizeFilter::cubic, merge.size());
  const auto area = [&](const Config& settings, bool most) {
    return settings[most ? "max_pixels" : "min_pixels"].or_else(
        settings["size"][most ? "longest_edge" : "shortest_edge"]);
  };
  const Config most = area(source.overrides, true).or_else(area(source.processor, true));
  rules.max_pixels = std::min(most.integer(), kMaxPixels);
  if (rules.max_pixels < int64_t{rules.token_side()} * rules.token_side()) most.refuse("that is less than one token");
  rules.min_pixels = std::clamp<int64_t>(area(source.overrides, false).or_else(area(source.processor, false)).integer(),
                                         1, rules.max_pixels);
  rules.max_pixels_chosen = static_cast<bool>(area(source.overrides, true));
  rules.before = "<|vision_start|>";
  rules.token = "<|image_pad|>";
  rules.after = "<|vision_end|>";
  rules.placeholder = rules.before + rules.token + rules.after;
}

// The three axes take turns, until each has had its section.
std::vector<int> interleaved_axes(const Config& text) {
  const Config rope = with_defaults(rope_parameters(text, kFullAttention).or_else(Config::parse("{}", "")),
                                    R"({"mrope_section": [11, 11, 10]})");
  if (!rope["mrope_interleaved"].flag_or(true)) rope["mrope_interleaved"].refuse("this family always interleaves");
  const std::vector<Config> sections = rope["mrope_section"].items();
  if (sections.size() != kRotaryAxes) rope["mrope_section"].refuse("it must have three sizes");
  std::vector<int> axes(kMaxHeadDim / 2);
  for (int pair = 0; pair < std::ssize(axes); ++pair) {
    if (pair / kRotaryAxes < sections[pair % kRotaryAxes].integer()) axes[pair] = pair % kRotaryAxes;
  }
  return axes;
}

}  // namespace

ModelSpec describe_qwen3_5_tower(const TowerSource& source) {
  constexpr float kEpsilon = 1e-6F;
  const Config stored = source.model["vision_config"];
  const Config vision =
      with_defaults(stored, fmt::format(R"({{"num_hidden_layers": {}, "num_attention_heads": {},
      "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16, "spatial_merge_size": 2,
      "temporal_patch_size": 2, "num_position_embeddings": 2304, "hidden_act": "gelu_pytorch_tanh"}})",
                                        stored["depth"].size_or(27), stored["num_heads"].size_or(16)));
  if (const Config deep = vision["deepstack_visual_indexes"]; !deep.items().empty()) {
    deep.refuse("nibble does not implement it");
  }
  const std::string at = source.find_prefix("patch_embed.proj.", "model.visual.");
  TowerBuilder builder(source, vision, at, "blocks.");
  read_qwen3_5_rules(builder, source, vision["spatial_merge_size"]);
  TowerSpec& tower = builder.tower();
  tower.decoder_axes = interleaved_axes(source.model["text_config"]);

  tower.frames = size_up_to(vision["temporal_patch_size"], 4);
  builder.embed_patches("patch_embed.proj", true);
  const int positions = vision["num_position_embeddings"].size();
  tower.positions = PatchPositions::stretched;
  tower.table_side = static_cast<int>(std::sqrt(positions));
  tower.position_table = builder.table("pos_embed.weight", positions);
  tower.last_norm = builder.layer_norm(at + "merger.norm", kEpsilon);
  const int64_t merged = int64_t{tower.images.merge} * tower.images.merge * builder.width();
  tower.projector = {{builder.linear(at + "merger.linear_fc1", merged, merged, true), Activation::gelu},
                     {builder.linear(at + "merger.linear_fc2", source.decoder_hidden, merged, true)}};
  builder.add_plain_layers(
      {"norm1", "attn", true, "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2"},
      builder.unmasked_attention(vision["rope_parameters"]["rope_theta"].positive_or(1e4), kRowAxis), kEpsilon);
  return builder.finish();
}

}  // namespace nibble
