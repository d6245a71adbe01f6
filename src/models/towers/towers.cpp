#include "models/towers/towers.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"

namespace nibble {

// These are beside this file.
ModelSpec describe_gemma3_tower(const TowerSource& source);
ModelSpec describe_gemma4_tower(const TowerSource& source);
ModelSpec describe_llama4_tower(const TowerSource& source);
ModelSpec describe_qwen3_5_tower(const TowerSource& source);

namespace {

struct Tower {
  std::string_view model_type;
  ModelSpec (*describe)(const TowerSource&);
  std::string_view settings;  // of its processor, besides those of all
};

constexpr std::array kTowers = {
    Tower{"gemma3", describe_gemma3_tower, "size do_pan_and_scan"},
    Tower{"gemma4", describe_gemma4_tower, "max_soft_tokens"},
    Tower{"llama4", describe_llama4_tower, "size max_patches resize_to_max_canvas"},
    Tower{"qwen3_5", describe_qwen3_5_tower, "size min_pixels max_pixels"},
    Tower{"qwen3_5_moe", describe_qwen3_5_tower, "size min_pixels max_pixels"},
};

}  // namespace

ModelSpec describe_tower(const TowerSource& source) {
  const Config type = source.model["model_type"];
  const std::string name = type.text();
  const auto* tower = std::ranges::find(kTowers, name, &Tower::model_type);
  if (tower == kTowers.end()) type.refuse("nibble has vision towers only for gemma3, gemma4, llama4 and qwen3_5");
  if (!source.processor) {
    fail("the checkpoint has no preprocessor_config.json, nor an image_processor in processor_config.json");
  }
  ModelSpec spec = tower->describe(source);
  spec.family = name;
  return spec;
}

bool reads_setting(const ModelSpec& tower, std::string_view key) {
  constexpr std::string_view kOfAll = "do_resize resample do_rescale rescale_factor do_normalize image_mean image_std";
  const std::string_view own = std::ranges::find(kTowers, tower.family, &Tower::model_type)->settings;
  return contains(fmt::format(" {} {} ", kOfAll, own), fmt::format(" {} ", key));
}

void adapt_to_images(StackSpec& decoder, const TowerSpec& tower) {
  for (LayerSpec& layer : decoder.layers) {
    for (BlockSpec& block : layer) {
      auto* attention = std::get_if<AttentionSpec>(&block.body);
      if (attention == nullptr) continue;
      AttentionMath& math = attention->math;
      math.sees_whole_images = math.mask.span == 0 ? tower.whole_in_full_layers : tower.whole_in_sliding_layers;
      if (tower.decoder_axes.empty()) continue;
      math.rotary.by_axis = true;
      attention->rope.axes = tower.decoder_axes;
      attention->rope.axes.resize(math.rotary.pairs);
    }
  }
}

}  // namespace nibble
