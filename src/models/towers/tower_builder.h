#pragma once

#include "models/spec_builder.h"
#include "models/towers/towers.h"

namespace nibble {

inline constexpr int kRowAxis = 1;
inline constexpr int kColumnAxis = 2;
inline constexpr int kMaxImageSide = 1 << 14;  // once it is resized

// The modules of a layer of LayerNorms, attention and an ungated MLP, all with biases.
struct PlainLayerNames {
  std::string attention_norm;
  std::string attention;  // under which are q_proj, k_proj and v_proj, or else one qkv
  bool fused = false;
  std::string output;
  std::string mlp_norm;
  std::string up;
  std::string down;
};

// The parts that towers share. All else must be added before the layers.
class TowerBuilder : public SpecBuilder {
 public:
  // `vision` has transformers' usual keys, and its defaults.
  TowerBuilder(const TowerSource& source, const Config& vision, const std::string& prefix, std::string_view layers);

  TowerSpec& tower() { return *spec().tower; }
  int width() { return spec().decoder.hidden; }
  // Of the image processor, or the user's in its place.
  Config setting(std::string_view key) const { return source_.overrides[key].or_else(source_.processor[key]); }
  // Reads how pixels are resized and scaled.
  ImageRules& read_processor(Sizing sizing, ResizeFilter usual_filter, int merge);
  // For a square or a tile, which must be the size that the tower was made for.
  void read_side();

  void embed_patches(const std::string& module, bool bias);
  MatrixId linear(const std::string& name, int64_t rows, int64_t cols, bool bias);
  VectorId table(const std::string& name, int64_t rows);
  LayerNormSpec layer_norm(const std::string& module, float epsilon);
  // With no weights yet. With a theta, half of each head turns by the first axis, and half by the other.
  AttentionSpec unmasked_attention(double theta = 0, int first_axis = kColumnAxis) const;
  void add_plain_layers(const PlainLayerNames& names, const AttentionSpec& like, float epsilon);

 private:
  const TowerSource& source_;
  Config vision_;
};

}  // namespace nibble
