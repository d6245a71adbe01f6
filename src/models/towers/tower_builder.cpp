#include "models/towers/tower_builder.h"

#include <fmt/format.h>

#include <cmath>

#include "base/error.h"
#include "models/families.h"

namespace nibble {
namespace {

constexpr int kMaxPatch = 64;
constexpr int kMaxMerge = 16;

// One for all channels, or one for each.
double of_channel(const Config& values, size_t channel) {
  const std::vector<Config> items = values.items();
  if (items.size() == 2 || items.size() > 3) values.refuse("it must have one value, or three");
  return items.empty() ? 0.5 : items[channel % items.size()].number();
}

Activation plain_activation(const Config& value) {
  if (value.text() == "gelu") return Activation::gelu;
  if (value.text() == "gelu_pytorch_tanh") return Activation::plain_gelu_tanh;
  value.refuse("nibble implements only gelu and gelu_pytorch_tanh in a tower");
}

}  // namespace

TowerBuilder::TowerBuilder(const TowerSource& source, const Config& vision, const std::string& prefix,
                           std::string_view layers)
    : SpecBuilder(with_defaults(vision, R"({"vocab_size": 1, "max_position_embeddings": 1})"),
                  prefix + std::string(layers)),
      source_(source),
      vision_(vision) {
  spec().prefix = "";
  spec().shares_files = true;
  spec().tower.emplace().prefix = prefix;
  if (const Config channels = vision.any_of({"num_channels", "in_channels"}); channels.size_or(3) != 3) {
    channels.refuse("nibble implements only RGB");
  }
}

ImageRules& TowerBuilder::read_processor(Sizing sizing, ResizeFilter usual_filter, int merge) {
  constexpr int kPillowBilinear = 2;
  constexpr int kPillowBicubic = 3;
  if (!setting("do_resize").flag_or(true)) setting("do_resize").refuse("nibble always resizes");
  if (merge > kMaxMerge) fail("config.json makes a token {} patches wide, and nibble's limit is {}", merge, kMaxMerge);
  const int64_t filter =
      setting("resample").integer_or(usual_filter == ResizeFilter::cubic ? kPillowBicubic : kPillowBilinear);
  if (filter != kPillowBilinear && filter != kPillowBicubic) {
    setting("resample").refuse("nibble implements only 2 (bilinear) and 3 (bicubic)");
  }
  const double factor = setting("do_rescale").flag_or(true) ? setting("rescale_factor").positive_or(1.0 / 255) : 1;
  const bool normalizes = setting("do_normalize").flag_or(sizing != Sizing::token_budget);
  for (size_t channel = 0; channel < 3; ++channel) {
    const double mean = normalizes ? of_channel(setting("image_mean"), channel) : 0;
    const double deviation = normalizes ? of_channel(setting("image_std"), channel) : 1;
    if (deviation <= 0) setting("image_std").refuse("it must be above 0");
    tower().pixel_scales[channel] = static_cast<float>(factor / deviation);
    tower().pixel_offsets[channel] = static_cast<float>(-mean / deviation);
  }
  return tower().images = {.sizing = sizing,
                           .filter = filter == kPillowBicubic ? ResizeFilter::cubic : ResizeFilter::triangle,
                           .patch = size_up_to(vision_["patch_size"], kMaxPatch),
                           .merge = merge};
}

void TowerBuilder::read_side() {
  ImageRules& rules = tower().images;
  rules.side = size_up_to(vision_["image_size"], kMaxImageSide);
  if (rules.side % rules.token_side() != 0) vision_["image_size"].refuse("it must hold a whole number of tokens");
  for (const char* key : {"height", "width"}) {
    const Config given = setting("size")[key];
    if (given.size_or(rules.side) != rules.side) given.refuse(fmt::format("the tower was made for {}", rules.side));
  }
}

void TowerBuilder::embed_patches(const std::string& module, bool bias) {
  const int64_t patch = tower().images.patch;
  spec().decoder.embedding = linear(tower().prefix + module, width(), 3 * patch * patch * tower().frames, bias);
}

MatrixId TowerBuilder::linear(const std::string& name, int64_t rows, int64_t cols, bool bias) {
  const MatrixId id = matrix(name, rows, cols);
  spec().matrices[id].needs_bias = bias;
  return id;
}

VectorId TowerBuilder::table(const std::string& name, int64_t rows) {
  const VectorId id = vector({tower().prefix + name}, rows * width());
  spec().vectors[id].filters = true;
  return id;
}

LayerNormSpec TowerBuilder::layer_norm(const std::string& module, float epsilon) {
  return {vector({module + ".weight"}, width()), vector({module + ".bias"}, width()), epsilon};
}

AttentionSpec TowerBuilder::unmasked_attention(double theta, int first_axis) const {
  AttentionSpec attention{.math = attention_math({})};
  attention.math.mask.kind = MaskKind::bidirectional;
  if (theta == 0) return attention;
  const int dims = attention.math.head_dim;
  if (dims % 4 != 0) fail("config.json gives the tower heads of {}, but RoPE on two axes needs a multiple of 4", dims);
  attention.math.rotary = {.pairs = dims / 2, .partner_offset = dims / 2, .by_axis = true};
  for (const int axis : {first_axis, kRowAxis + kColumnAxis - first_axis}) {
    for (int pair = 0; pair < dims / 4; ++pair) {
      attention.rope.frequencies.push_back(static_cast<float>(std::pow(theta, -4.0 * pair / dims)));
      attention.rope.axes.push_back(axis);
    }
  }
  return attention;
}

void TowerBuilder::add_plain_layers(const PlainLayerNames& names, const AttentionSpec& like, float epsilon) {
  const int64_t inner = vision_["intermediate_size"].size();
  const int64_t heads = like.math.output_width();
  const auto projection = [&](int part) {
    if (!names.fused) return linear(fmt::format("{}.{}_proj", names.attention, "qkv"[part]), heads, width(), true);
    const MatrixId id = linear(names.attention + ".qkv", heads, width(), true);
    Place& place = spec().matrices[id].places.front();
    place.shape = {.rows = 3 * heads, .cols = width(), .parts = 3, .part = part};
    place.first_row = part * heads;
    return id;
  };
  for (int n = 0; n < layers(); ++n) {
    add_layer();
    AttentionSpec attention = like;
    attention.q = projection(0);
    attention.k = projection(1);
    attention.v = projection(2);
    attention.output = linear(names.output, width(), heads, true);
    add_block("", attention).layer_norm = layer_norm(names.attention_norm, epsilon);
    const MlpSpec mlp{.up = linear(names.up, inner, width(), true),
                      .down = linear(names.down, width(), inner, true),
                      .activation = plain_activation(vision_["hidden_act"])};
    add_block("", mlp).layer_norm = layer_norm(names.mlp_norm, epsilon);
  }
}

}  // namespace nibble
