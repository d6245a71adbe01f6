#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/module_shape.h"
#include "models/blocks.h"
#include "models/image_rules.h"
#include "models/model_task.h"

// A model as data: its stacks of layers, their residual blocks, and the weights that they need in logical sizes.
// Names are relative to the decoder's prefix, which the plan finds from the tensors.
namespace nibble {

// Indexes into ModelSpec::matrices and ModelSpec::vectors.
using MatrixId = int;
using VectorId = int;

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
  int copies = 1;             // one for each expert; none if a drafter borrows its target's
  bool beside_stack = false;  // its name lies outside the decoder's prefix
  bool needs_bias = false;    // a stored bias is used in any case
  bool refuses_bias = false;  // the way that it is applied has no place for one
};

// Loaded as (stored + offset) * factor.
struct VectorSpec {
  std::vector<std::string> names;
  int64_t size = 0;
  float offset = 0;
  float factor = 1;
  bool filters = false;  // stored with several axes, such as [channels, 1, taps]
  bool integers = false;
};

// An RMSNorm.
struct NormSpec {
  VectorId weight = kAbsent;
  float epsilon = 0;
};

struct LayerNormSpec {
  VectorId weight = kAbsent;
  VectorId bias = kAbsent;
  float epsilon = 0;
};

struct RopeTable {
  std::vector<float> frequencies;
  // Used instead when the server's context is longer than `long_after`.
  std::vector<float> long_frequencies;
  int64_t long_after = 0;
  double ntk_factor = 0;  // of dynamic NTK scaling, which slows those further as the context grows
  std::vector<int> axes;  // of each pair, in M-RoPE

  // One table serves every request, because cached keys are already rotated.
  std::vector<float> frequencies_for(int64_t context) const;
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
  bool norms_span_heads = false;  // those of q and k each take all the heads at once
  VectorId sinks = kAbsent;
  int cache_layer = 0;  // itself, unless it reads an earlier layer's keys and values
};

struct LatentAttentionSpec {
  std::string module;  // a KV scale is stored under it
  int layer = 0;
  LatentMath math;
  RopeTable rope;
  MatrixId q_down = kAbsent;  // without it, q reads the block's input
  std::optional<NormSpec> q_norm;
  MatrixId q = kAbsent;
  MatrixId kv_down = kAbsent;  // gives c and r
  NormSpec kv_norm;
  MatrixId kv_up = kAbsent;  // Wk and then Wv, for each head in turn
  MatrixId output = kAbsent;
};

// Some of the rows of a matrix.
struct RowsSpec {
  MatrixId matrix = kAbsent;
  int64_t first = 0;
};

struct RecurrentSpec {
  RecurrentMath math;
  // If the math is by key head, q stands for all four, and b for both.
  RowsSpec q;
  RowsSpec k;
  RowsSpec v;
  RowsSpec z;
  RowsSpec b;
  RowsSpec a;
  VectorId filters = kAbsent;  // [channels, taps]; a delta net's channels are q, k, v, and Mamba's v, k, q
  VectorId filter_bias = kAbsent;
  VectorId log_rates = kAbsent;  // A_log
  VectorId step_bias = kAbsent;
  VectorId skips = kAbsent;  // D
  NormSpec norm;             // of a delta net's head; or of Mamba's output, over each key head's part
  MatrixId output = kAbsent;
};

struct MlpSpec {
  MatrixId gate = kAbsent;  // without one, `up` serves as both
  MatrixId up = kAbsent;
  MatrixId down = kAbsent;
  Activation activation = Activation::silu;
};

// experts_output_norm(the routed experts) + shared_output_norm(the shared expert)
struct MoeSpec {
  RouterMath math;
  MatrixId router = kAbsent;
  VectorId selection_bias = kAbsent;
  VectorId expert_factors = kAbsent;
  MlpSpec experts;
  std::optional<MlpSpec> shared;
  MatrixId shared_gate = kAbsent;  // of one row, whose sigmoid multiplies the shared expert
  // If the routed experts work in a narrower space, the ways there and back.
  MatrixId to_latent = kAbsent;
  MatrixId from_latent = kAbsent;
  // In place of the block's norm.
  std::optional<NormSpec> router_norm;
  std::optional<NormSpec> experts_norm;
  std::optional<NormSpec> experts_output_norm;
  std::optional<NormSpec> shared_output_norm;
};

// projection(activation(gate x) * this layer's part of the token's per-layer input)
struct LayerInputSpec {
  MatrixId gate = kAbsent;
  MatrixId projection = kAbsent;
  Activation activation = Activation::silu;
};

using Body = std::variant<AttentionSpec, LatentAttentionSpec, RecurrentSpec, MlpSpec, MoeSpec, LayerInputSpec>;

// A residual block: x = post_norm((x + output_norm(body(norm(x))) * the stack's branch_scale) * scalar)
struct BlockSpec {
  std::optional<NormSpec> norm;
  Body body;
  std::optional<NormSpec> output_norm;
  VectorId scalar = kAbsent;  // of one value
  std::optional<LayerNormSpec> post_norm;
  std::optional<LayerNormSpec> layer_norm;  // a tower's, in place of `norm`
};

using LayerSpec = std::vector<BlockSpec>;

// Once for each token: (table[token] * sqrt(width) + norm(projection(embedding))) / sqrt(2), `width` for each layer.
struct LayerInputsSpec {
  int width = 0;
  MatrixId table = kAbsent;
  MatrixId projection = kAbsent;
  NormSpec norm;
};

// As in BERT: norm(embedding + positions[first_position + position] + segments[0, or 1 in a pair's second text]).
struct LearnedPositionsSpec {
  MatrixId positions = kAbsent;
  int first_position = 0;
  MatrixId segments = kAbsent;
  LayerNormSpec norm;
};

// Gives one row for each sequence, in place of logits: its hidden state, or with labels head(tanh(dense(that))).
struct PoolerSpec {
  Pooling kind = Pooling::last;
  MatrixId dense = kAbsent;  // without it there is no tanh
  std::vector<int> labels;   // rows of the head
};

// From tokens, through the layers, to logits or a pooled row.
struct StackSpec {
  int hidden = 0;
  MatrixId embedding = kAbsent;
  float embedding_scale = 1;
  std::optional<NormSpec> embedding_norm;
  std::optional<LearnedPositionsSpec> learned_positions;
  float branch_scale = 1;
  std::optional<LayerInputsSpec> layer_inputs;
  std::vector<LayerSpec> layers;
  std::optional<NormSpec> final_norm;
  MatrixId head = kAbsent;
  float logit_cap = 0;
  std::optional<PoolerSpec> pooler;

  // Those of one kind, in order.
  template <class Kind>
  std::vector<const Kind*> bodies() const {
    std::vector<const Kind*> found;
    for (const LayerSpec& layer : layers) {
      for (const BlockSpec& block : layer) {
        if (const Kind* body = std::get_if<Kind>(&block.body)) found.push_back(body);
      }
    }
    return found;
  }

  bool is_encoder() const {
    const std::vector<const AttentionSpec*> layers_that_attend = bodies<AttentionSpec>();
    return !layers_that_attend.empty() && layers_that_attend.front()->math.mask.kind == MaskKind::bidirectional;
  }
  // Then a prompt cannot be computed in chunks, or from a cached prefix.
  bool needs_whole_prompts() const { return is_encoder() || (pooler && pooler->kind != Pooling::last); }
};

enum class DraftMethod : uint8_t { none, ngram, suffix, draft_model, assistant, eagle3, mtp, dflash };

// What ties a drafter's stack to its target. Without a head of its own it has the target's.
struct DrafterSpec {
  DraftMethod method = DraftMethod::draft_model;
  int usual_drafts = 0;  // if its config says

  // The target's state is tap_projection(taps_norm(its residual streams as they enter these layers, side by side)).
  // Without taps it is the input of the target's head.
  std::vector<int> taps;
  std::vector<NormSpec> tap_norms;  // one for each, or none
  std::optional<NormSpec> taps_norm;
  MatrixId tap_projection = kAbsent;

  // The layers read input_projection(token_norm(embedding), state_norm(state)). EAGLE's attention reads the pair
  // itself.
  std::optional<NormSpec> token_norm;
  std::optional<NormSpec> state_norm;
  MatrixId input_projection = kAbsent;
  bool normed_residual = false;  // EAGLE's starts as the state, with or without its norm
  // The next draft's state is output_projection(the final norm of the last layer's output).
  bool normed_output = true;
  MatrixId output_projection = kAbsent;
  VectorId token_offsets = kAbsent;  // from each row of a smaller head to its token

  // DFlash's.
  int mask_token = 0;
  bool context_passes_norm = false;  // each layer's own, on its way to the keys and values
};

// What a tower adds to each patch for its place.
enum class PatchPositions : uint8_t {
  each,       // the table has a row for each patch of a tile
  by_axis,    // it has `table_side` rows for the columns, and as many for the rows
  stretched,  // it is a square of that side, stretched over the patches with its corners aligned
};

// The bounds of a matrix's inputs and outputs: four vectors of one value each.
struct ClipSpec {
  MatrixId matrix = kAbsent;
  VectorId input_min = kAbsent;
  VectorId input_max = kAbsent;
  VectorId output_min = kAbsent;
  VectorId output_max = kAbsent;
};

struct ProjectorLayer {
  MatrixId matrix = kAbsent;
  std::optional<Activation> activation;
};

// What makes a stack a vision tower. Its embedding is the matrix that reads a patch of pixels.
struct TowerSpec {
  ImageRules images;
  std::string prefix;  // under which every tensor is the tower's

  // A patch is (channel, time, y, x), or else (y, x, channel). A byte of it becomes byte * scale + offset.
  bool channel_last = false;
  int frames = 1;
  std::array<float, 3> pixel_scales{};
  std::array<float, 3> pixel_offsets{};

  PatchPositions positions = PatchPositions::each;
  VectorId position_table = kAbsent;
  int table_side = 0;
  VectorId class_embedding = kAbsent;  // a further row, which has the table's last position and gives no token
  int first_coordinate = 0;            // of the patches, for RoPE
  std::optional<LayerNormSpec> first_norm;
  std::vector<ClipSpec> clips;
  std::optional<LayerNormSpec> last_norm;

  // A token's patches are put side by side, or with a factor are added up. Then comes (x - mean) * scale, the stack's
  // final norm, and the projector.
  float pooling_factor = 0;
  VectorId pooled_mean = kAbsent;
  VectorId pooled_scale = kAbsent;
  std::vector<ProjectorLayer> projector;

  // In the decoder.
  bool whole_in_sliding_layers = false;  // see AttentionMath::sees_whole_images
  bool whole_in_full_layers = false;
  std::vector<int> decoder_axes;  // if it has M-RoPE: the axes of its leading pairs
  int filler_token = 0;           // what other tables than the embedding read at an image's tokens
};

// Tensors that a checkpoint may hold and the model does not need.
struct Unneeded {
  std::string prefix;
  std::string reason;
};

struct ModelSpec {
  std::string family;
  std::string wrapper;                  // the model_type of a multimodal model around the decoder, if there is one
  std::string layers_name = "layers.";  // what a layer's number follows
  std::optional<std::string> prefix;    // of its names, if the plan need not find it
  bool shares_files = false;            // with another spec, which accounts for all the other tensors
  TaskRules task;
  int vocab = 0;
  int64_t max_context = 0;
  int64_t default_context = 0;
  bool head_may_be_tied = false;
  bool trained_in_bf16 = false;  // then the embedding's scale was rounded, and the fast path rounds it too

  std::vector<MatrixSpec> matrices;
  std::vector<VectorSpec> vectors;
  std::vector<Unneeded> unneeded;

  StackSpec decoder;
  std::optional<DrafterSpec> drafter;  // if that stack drafts for another model
  std::optional<TowerSpec> tower;      // if it turns images into another model's embeddings
};

}  // namespace nibble
