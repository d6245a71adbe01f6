#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "models/blocks.h"

// Each op works on every row of a step. Inputs and outputs are different buffers, of which ops use as many leading
// columns as they need.
namespace nibble {

// Indexes into a Program's lists, or kAbsent.
using BufferRef = int;
using MatrixRef = int;  // with its bias and transforms, which products apply
using VectorRef = int;
using CacheRef = int;

// RMSNorm: x / sqrt(mean(x^2) + epsilon) * weight
struct Norm {
  VectorRef weight = kAbsent;
  float epsilon = 0;
};

// What a row is looked up by. Its segment is 1 in the second text of a pair, and otherwise 0.
enum class EmbedKey : uint8_t { token, position, segment };

// output (+)= table[key - first_key] * scale, where output is a float32 buffer. Keys that the table lacks give zeros.
struct EmbedOp {
  static constexpr std::string_view kName = "embedding";
  MatrixRef table = kAbsent;  // without bias or transforms
  int first_key = 0;
  float scale = 1;
  BufferRef output = kAbsent;
  EmbedKey key = EmbedKey::token;
  bool accumulate = false;
};

// Puts the step's images in the place of their tokens' embeddings, in a float32 buffer.
struct InjectOp {
  static constexpr std::string_view kName = "image injection";
  BufferRef values = kAbsent;
  int width = 0;
};

// output (+)= the products of norm(input) with each matrix, side by side. The matrices may differ in everything but
// their number of inputs. There are at most four, and one when accumulating, which needs a float32 output.
struct ProjectOp {
  static constexpr std::string_view kName = "projection";
  BufferRef input = kAbsent;
  std::optional<Norm> norm;
  std::vector<MatrixRef> matrices;
  BufferRef output = kAbsent;
  bool accumulate = false;
};

// output = activation(gate x) * (up x), with x = norm(input). The two may differ in encoding and column order.
// Without a gate, `up` serves as both, which makes relu ReLU squared. Only then may the activation ignore its value.
struct GatedOp {
  static constexpr std::string_view kName = "gated projection";
  BufferRef input = kAbsent;
  std::optional<Norm> norm;
  MatrixRef gate = kAbsent;
  MatrixRef up = kAbsent;
  Activation activation = Activation::silu;
  BufferRef output = kAbsent;
};

// Paged attention: normalizes and rotates each head, writes keys and values to their pages, attends, and applies the
// gate. With no q heads, it only writes the pages.
struct AttentionOp {
  static constexpr std::string_view kName = "attention";
  BufferRef projected = kAbsent;
  AttentionMath math;
  std::optional<Norm> q_norm;  // each over one head
  std::optional<Norm> k_norm;
  std::optional<Norm> v_norm;
  VectorRef frequencies = kAbsent;  // math.rotary.pairs of them, and then any axes
  VectorRef sinks = kAbsent;        // or one for each q head: a score in the softmax that has no value
  CacheRef cache = kAbsent;
  BufferRef output = kAbsent;
};

// Latent attention in the absorbed form. It normalizes c, rotates r and the queries, and caches (c, r).
struct LatentAttentionOp {
  static constexpr std::string_view kName = "latent attention";
  BufferRef queries = kAbsent;
  BufferRef latents = kAbsent;
  int first_latent = 0;  // the column at which c and r start
  LatentMath math;
  Norm norm;
  VectorRef frequencies = kAbsent;
  // For each head, dense and with no bias or transforms: Wk transposed, and Wv.
  std::vector<MatrixRef> key_ups;
  std::vector<MatrixRef> value_ups;
  CacheRef cache = kAbsent;
  BufferRef output = kAbsent;
};

// Advances each sequence's state by its rows. state_layout.h says what that holds.
struct RecurrentOp {
  static constexpr std::string_view kName = "recurrent layer";
  BufferRef projected = kAbsent;
  BufferRef gates = kAbsent;  // float32
  RecurrentMath math;
  VectorRef filters = kAbsent;      // [taps, channels], the channels being q, k, v
  VectorRef filter_bias = kAbsent;  // or none
  VectorRef log_rates = kAbsent;
  VectorRef step_bias = kAbsent;
  VectorRef skips = kAbsent;  // Mamba's
  std::optional<Norm> norm;   // a delta net's, over one head
  int first_block = 0;
  BufferRef output = kAbsent;
};

// Consecutive runs of columns, each with an RMSNorm of its own. The weight covers them all.
struct NormSpan {
  int first = 0;
  int run = 0;
  int runs = 1;
  Norm norm;
  // For a single run, of which other ranks hold parts or copies: where its mean square is summed, and what the squares
  // of this part count for.
  int mean_column = 0;
  float share = 0;
};

// Fills a float32 buffer with this rank's shares of the spans' mean squares, and zeros.
struct MeanSquareOp {
  static constexpr std::string_view kName = "mean square";
  BufferRef values = kAbsent;
  std::vector<NormSpan> spans;
  BufferRef means = kAbsent;
};

// Normalizes the spans in place, by their own mean squares unless those are given.
struct NormOp {
  static constexpr std::string_view kName = "norm";
  BufferRef values = kAbsent;
  std::vector<NormSpan> spans;
  BufferRef means = kAbsent;
};

// values = (values - mean) / sqrt(variance + epsilon) * weight + bias, in a float32 buffer
struct LayerNormOp {
  static constexpr std::string_view kName = "layer norm";
  BufferRef values = kAbsent;
  int width = 0;
  Norm norm;
  VectorRef bias = kAbsent;
};

// Experts of one layer may differ from one another in width, and any two matrices in encoding and column order.
// All of them have a gate, or none.
struct Expert {
  MatrixRef gate = kAbsent;
  MatrixRef up = kAbsent;
  MatrixRef down = kAbsent;
};

// output (+)= the weighted sum, over each token's chosen experts, of down(activation(gate x) * (up x)), with
// x = norm(input). All three buffers are float32. When accumulating, the output may be the input.
struct MoeOp {
  static constexpr std::string_view kName = "mixture of experts";
  BufferRef input = kAbsent;
  int width = 0;  // of the input and the output
  std::optional<Norm> norm;
  BufferRef router_logits = kAbsent;
  RouterMath router;
  VectorRef selection_bias = kAbsent;
  VectorRef expert_factors = kAbsent;
  // One on other ranks is empty, and adds nothing here. One beyond the router's is always chosen, with weight 1.
  std::vector<std::optional<Expert>> experts;
  Activation activation = Activation::silu;
  BufferRef output = kAbsent;
  bool accumulate = false;
  // Or a float32 buffer that is added too, times the sigmoid of the logit after the experts'.
  BufferRef shared = kAbsent;

  // For each token.
  int choices() const { return router.top_k + static_cast<int>(experts.size()) - router.experts; }
};

// output = ((accumulate ? output : 0) + norm(input) * factor) * scale, between float32 buffers. The norm treats each
// run of `norm_width` columns alone, with the same weight.
struct AddOp {
  static constexpr std::string_view kName = "residual add";
  BufferRef input = kAbsent;
  int width = 0;
  std::optional<Norm> norm;
  int norm_width = 0;
  BufferRef output = kAbsent;
  bool accumulate = true;
  VectorRef scale = kAbsent;  // of one value
  float factor = 1;
  int first_output = 0;   // column
  bool gathered = false;  // each row reads the input's row that Step::state_rows names
};

// values = activation(values) * factors[first_factor...], between float32 buffers
struct ModulateOp {
  static constexpr std::string_view kName = "modulation";
  BufferRef values = kAbsent;
  int width = 0;
  Activation activation = Activation::silu;
  BufferRef factors = kAbsent;
  int first_factor = 0;
};

// Each row is made of a run of `rows` rows of the input: side by side, or with a factor, that times their sum. Both
// buffers are float32.
struct MergeOp {
  static constexpr std::string_view kName = "patch merging";
  BufferRef input = kAbsent;
  int width = 0;
  int rows = 0;
  float factor = 0;
  BufferRef output = kAbsent;
};

// output[first_output...] = clamp((input - offsets) * factors, low, high), where the two buffers may be one.
// Any of the vectors may be absent.
struct RescaleOp {
  static constexpr std::string_view kName = "rescaling";
  BufferRef input = kAbsent;
  int width = 0;
  BufferRef output = kAbsent;
  int first_output = 0;
  VectorRef low = kAbsent;  // these two have one value
  VectorRef high = kAbsent;
  VectorRef offsets = kAbsent;
  VectorRef factors = kAbsent;
};

// Sums a whole float32 buffer over the ranks, in place.
struct AllReduceOp {
  static constexpr std::string_view kName = "all-reduce";
  BufferRef values = kAbsent;
};

// logits = head norm(input), for the step's output rows only; then cap * tanh(logits / cap) unless the cap is 0.
// Ranks hold consecutive parts of the vocabulary.
struct LogitsOp {
  static constexpr std::string_view kName = "logits";
  BufferRef input = kAbsent;  // float32
  Norm norm;
  MatrixRef head = kAbsent;
  float cap = 0;
  int first_token = 0;  // the token of the head's first row
  int vocab = 0;        // of all the ranks together
};

// Takes the best token of each output row as a draft. Drafts are numbered from Step::first_draft.
struct DraftOp {
  static constexpr std::string_view kName = "drafting";
  LogitsOp logits;
  VectorRef token_offsets = kAbsent;  // or one to add for each of the whole head's rows
};

// In place of logits. Each output row is the last of its sequence, and stands for all that sequence's rows in the step.
struct PoolOp {
  static constexpr std::string_view kName = "pooling";
  BufferRef input = kAbsent;  // float32, and the same on every rank
  int width = 0;
  Pooling kind = Pooling::last;
};

using Op =
    std::variant<EmbedOp, ProjectOp, GatedOp, AttentionOp, LatentAttentionOp, RecurrentOp, MoeOp, MeanSquareOp, NormOp,
                 LayerNormOp, AddOp, ModulateOp, AllReduceOp, LogitsOp, DraftOp, PoolOp, InjectOp, MergeOp, RescaleOp>;

}  // namespace nibble
