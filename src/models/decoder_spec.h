#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/module_shape.h"
#include "models/blocks.h"

// A model as data: its blocks, and the weights that they need in logical sizes. Names are relative to the decoder's
// prefix, which the plan finds from the tensors.
namespace nibble {

// Indexes into DecoderSpec::matrices and DecoderSpec::vectors.
using MatrixId = int;
using VectorId = int;
inline constexpr int kAbsent = -1;

// Where a matrix may be stored: as some of the rows of a module.
struct Place {
  std::string module;  // '#' stands for the expert's number
  ModuleShape shape;
  int64_t first_row = 0;
  int64_t row_step = 1;
};

struct MatrixSpec {
  int layer = kAbsent;
  std::string role;  // for people: "q_proj", "experts.down_proj"
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<Place> places;  // the first that exists is taken
  int copies = 1;             // one for each expert
  bool needs_bias = false;    // a stored bias is used in any case
};

// Loaded as (stored + offset) * factor.
struct VectorSpec {
  std::vector<std::string> names;
  int64_t size = 0;
  float offset = 0;
  float factor = 1;
};

struct NormSpec {
  VectorId weight = kAbsent;
  float epsilon = 0;
};

struct RopeTable {
  std::vector<float> frequencies;
  // Used instead when the server's context is longer than `long_after`.
  std::vector<float> long_frequencies;
  int64_t long_after = 0;
};

struct AttentionSpec {
  std::string module;  // KV scales are stored under it
  AttentionMath math;
  RopeTable rope;
  MatrixId q = kAbsent;
  MatrixId k = kAbsent;
  MatrixId v = kAbsent;
  MatrixId gate = kAbsent;
  MatrixId output = kAbsent;
  std::optional<NormSpec> q_norm;
  std::optional<NormSpec> k_norm;
  std::optional<NormSpec> v_norm;
  VectorId sinks = kAbsent;
  int cache_layer = 0;  // itself, unless it reads an earlier layer's keys and values
};

struct MlpSpec {
  MatrixId gate = kAbsent;
  MatrixId up = kAbsent;
  MatrixId down = kAbsent;
};

struct MoeSpec {
  RouterMath math;
  MatrixId router = kAbsent;
  VectorId selection_bias = kAbsent;
  VectorId expert_factors = kAbsent;
  MlpSpec experts;
  // In place of the layer's feed_forward_norm.
  std::optional<NormSpec> router_norm;
  std::optional<NormSpec> input_norm;
  std::optional<NormSpec> output_norm;
};

// The stream gains norm(projection(activation(gate x) * this layer's part of the token's per-layer input)).
struct LayerInputSpec {
  MatrixId gate = kAbsent;
  MatrixId projection = kAbsent;
  NormSpec norm;
};

// x += attention_output_norm(attention(attention_norm(x)))
// x += feed_forward_output_norm(mlp_output_norm(mlp(feed_forward_norm(x))) + moe(x))
struct LayerSpec {
  NormSpec attention_norm;
  AttentionSpec attention;
  std::optional<NormSpec> attention_output_norm;
  NormSpec feed_forward_norm;
  std::optional<MlpSpec> mlp;  // beside experts, it is the shared one
  std::optional<NormSpec> mlp_output_norm;
  std::optional<MoeSpec> moe;
  std::optional<NormSpec> feed_forward_output_norm;
  std::optional<LayerInputSpec> layer_input;
  VectorId scalar = kAbsent;  // at the end, it multiplies the whole stream
};

// Once for each token: (table[token] * sqrt(width) + norm(projection(embedding))) / sqrt(2), `width` for each layer.
struct LayerInputsSpec {
  int width = 0;
  MatrixId table = kAbsent;
  MatrixId projection = kAbsent;
  NormSpec norm;
};

// Tensors that a checkpoint may hold and the model does not need.
struct Unneeded {
  std::string prefix;
  std::string reason;
};

struct DecoderSpec {
  std::string family;
  int hidden = 0;
  int vocab = 0;
  int64_t max_context = 0;
  int64_t default_context = 0;
  Activation activation = Activation::silu;

  std::vector<MatrixSpec> matrices;
  std::vector<VectorSpec> vectors;
  std::vector<Unneeded> unneeded;

  MatrixId embedding = kAbsent;
  float embedding_scale = 1;
  bool trained_in_bf16 = false;  // then the scale was rounded, and the fast path rounds it too
  std::optional<LayerInputsSpec> layer_inputs;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  MatrixId head = kAbsent;  // its name lies outside the decoder's prefix
  bool head_may_be_tied = false;
  float logit_cap = 0;
};

}  // namespace nibble
