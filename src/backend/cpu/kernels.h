#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "models/blocks.h"
#include "plan/program/program.h"
#include "quant/encoding.h"

// What the backend asks of an instruction set. kernels/ implements it once, and is compiled for each.
namespace nibble::cpu {

// Products work on slabs of this many matrix rows. Their results are [tokens, kSlabRows].
inline constexpr int kSlabRows = 64;
inline constexpr int kColumnMultiple = 32;
// Integer products take this many columns at a time, for a tile of at most this many tokens.
inline constexpr int kStepColumns = 16;
inline constexpr int kTileTokens = 8;
// A product may read, and ignore, the room for further tokens up to a multiple of this.
inline constexpr int kPaddedTokens = 16;

// Dense weights are row-major, so that a file's bytes serve as they are.
//
// Packed weights are a run of slabs, the last one padded. A slab is a run of groups, which a product reads from start
// to end, and a group is its scales [kSlabRows], any zeros [kSlabRows] and its codes [words, kSlabRows]. So a vector's
// lanes are rows, and no product needs a sum across lanes. A word is one fp8 code, four int8 codes, or eight 4-bit
// codes, of which byte j holds columns j (low) and j + 4 (high).
struct Weights {
  const std::byte* data = nullptr;
  CodeKind codes = CodeKind::bf16;
  ScaleKind scales = ScaleKind::none;
  bool has_zeros = false;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t group = 0;  // in columns, even when it is the whole row
  int64_t zeros_offset = 0;
  int64_t codes_offset = 0;
  int64_t group_bytes = 0;
  int64_t slab_bytes = 0;
  float global_scale = 1;
  const float* table = nullptr;  // the 16 values of fp4 or table4 codes
};

enum class InputType : uint8_t { f32, bf16, int16, int8, int8_rows };

// How activations are laid out for a product. f32 and bf16 are row-major. So is int16, with a scale after each row.
//
// int8 has a scale for each `block` columns. Trained models put a few values far above the rest, which would leave a
// block's other values little precision, so those outliers are set aside in float32. Tokens lie in tiles of
// kTileTokens, the last one narrower. A tile is a run of blocks and then a list of outliers for each token, and a block
// is BlockHeader [tokens] and then int8 [steps, tokens, kStepColumns].
//
// int8_rows, for AMX, has a row for each token: its values, its headers and its outliers.
struct InputForm {
  InputType type = InputType::f32;
  int64_t cols = 0;
  int64_t token_bytes = 0;
  int block = 0;
  int zero_point = 0;   // of the weights' codes, as the dot product sees them
  int outliers = 0;     // the room in a list, with its end
  float largest = 127;  // what a block's largest value becomes

  bool operator==(const InputForm&) const = default;
};

constexpr int64_t narrowed_bytes(int64_t cols) { return kSlabRows * (4 + 2 * cols); }

struct BlockHeader {
  float scale;
  int32_t offset;  // -zero_point * the sum of the block's values
};

struct Outlier {
  int32_t col;  // -1 ends a list
  float value;
};

inline constexpr int kMaxStreams = 4;

// Up to kMaxStreams slabs, evenly spaced.
struct SlabSet {
  int64_t first = 0;
  int64_t step = 0;
  int count = 1;

  [[gnu::always_inline]] int64_t operator[](int index) const { return first + index * step; }
};

enum class CacheType : uint8_t { f32, bf16, fp8 };

// One KV head of one sequence. Its part of a page is keys [padded_dim, kPageTokens], so that a vector's lanes are
// positions, and then values [kPageTokens, padded_dim].
struct HeadPages {
  std::byte* data = nullptr;  // the head's part of page 0
  int64_t page_bytes = 0;
  const int32_t* pages = nullptr;
  int first_page = 0;
  CacheType type = CacheType::f32;
  int dim = 0;
  int padded_dim = 0;
  int latent_dim = 0;  // if not 0, there are no values but so many leading dimensions of the keys; it is padded too
  float score_cap = 0;
};

inline constexpr int kHeadDimMultiple = 16;
inline constexpr int kAttentionBlock = 64;  // positions between updates of the running softmax

// A query's running softmax over the positions from `first` to `last`.
struct QueryState {
  int first;
  int last;
  float largest;  // score
  float total;    // of exp(score - largest)
};

inline constexpr int kChunkTokens = kPageTokens;

// Some tokens' work on one head of a recurrent state, whose tiles are [key_stride, kTileColumns]. All padding is zero.
struct StateChunk {
  bool delta = false;
  int key_stride = 0;
  int tiles = 0;
  float* state[kMaxStateValueDim / kTileColumns] = {};
  float log_decays[kChunkTokens] = {};
  float strengths[kChunkTokens] = {};
  alignas(64) float keys[2 * kChunkTokens][kMaxStateKeyDim];  // and then the queries
  alignas(64) float values[kChunkTokens][kMaxStateValueDim];  // v, which becomes y
};

// Some of a LoRA factor. Its rows can be read up to a multiple of kColumnMultiple.
struct FactorRows {
  const std::byte* data = nullptr;
  bool bf16 = false;  // or else float32
  int64_t stride = 0;
  int rank = 0;
  int64_t width = 0;
};

inline constexpr int kShrinkRanks = 4;  // that share each load of the input

struct Kernels {
  const char* name;
  bool has_integer_dots;

  InputForm (*input_form)(const Weights& weights, int tokens, bool may_round);
  // Writes one token's columns into its tile.
  void (*prepare)(const float* values, const InputForm& form, std::byte* tile, int token, int tile_tokens);
  // Fills `products` for one slab, from the start of a tile. A token's results do not depend on the other tokens.
  void (*multiply)(const Weights& weights, int64_t slab, const InputForm& form, const std::byte* inputs, int tokens,
                   float* products);
  // The same bits for one token and several slabs. `products` is [slabs, kSlabRows]. Null if it is no faster.
  void (*multiply_one_token)(const Weights& weights, const SlabSet& slabs, const InputForm& form,
                             const std::byte* input, float* products);
  // The bits that multiply() gives for one token, in some rows of dense weights.
  void (*multiply_picked)(const Weights& weights, const int32_t* rows, int64_t count, const InputForm& form,
                          const std::byte* input, float* products);
  // Rounds a slab of dense weights for int16 inputs, into narrowed_bytes(). multiply() takes that as a slab 0.
  void (*narrow_slab)(const Weights& weights, int64_t slab, std::byte* narrowed);
  // All the columns of a row of dense weights.
  void (*widen_row)(const Weights& weights, int64_t row, float* values);
  // low = A values, and results += B low
  void (*shrink)(const FactorRows& a, const float* values, float* low);
  void (*expand)(const FactorRows& b, const float* low, float* results);

  // Adds each query's [dim] weighted values to its `sums` [padded_dim]. Queries are in order of position, and do not
  // depend on one another.
  void (*attend)(const HeadPages& head, const float* queries, int count, QueryState* states, float* sums);

  // results = silu(bias + the sum over taps of filter * input). `bias` may be null.
  void (*convolve)(const float* const* inputs, int taps, const float* filters, int64_t filter_stride, const float* bias,
                   float* results, int count);
  // For one token of the chunk, by the definition.
  void (*recur)(StateChunk& chunk, int token);
  // For all of them, by matrix products.
  void (*recur_chunk)(StateChunk& chunk);

  float (*sum)(const float* values, int64_t count);
  float (*sum_squares)(const float* values, int64_t count);
  void (*activate)(Activation activation, const float* gates, const float* ups, float* results, int64_t count);
  // values = exp((values - largest) * factor)
  void (*exponentiate)(float* values, int64_t count, float largest, float factor);
  void (*soft_cap)(float* values, int64_t count, float cap);
  // `count` is a multiple of kHeadDimMultiple.
  void (*narrow_to_bf16)(const float* values, std::byte* halves, int64_t count);
  // NaN if any value is not finite.
  float (*largest)(const float* values, int64_t count);
  // Reads whole kilobytes as `streams` interleaved runs, and returns a checksum.
  int32_t (*read_through)(const std::byte* data, int64_t bytes, int streams);
};

// Those that this processor can run, from the least preferred to the most.
std::vector<const Kernels*> supported_kernels();

// The most preferred, or the ones that NIBBLE_CPU_ISA names.
const Kernels& choose_kernels();

}  // namespace nibble::cpu
