// All that the host tells the shaders, in the syntax that C++ and GLSL share. Addresses come first, so that both lay
// the structs out alike. A null address leaves its feature out. Strides count elements.
#ifdef __cplusplus
#pragma once

#include <cstdint>

namespace nibble::vulkan {

using Address = uint64_t;
#else
#define Address uint64_t
#endif

// A matrix is cut into tiles of rows. Each plane of it is [tile][piece][row], where a piece is 16 bytes of a row's
// codes, or one scale, or one zero point. So neighbouring threads take neighbouring rows, and read one run of memory.
const int kTileRows = 32;
const int kPieceBytes = 16;
// The nibbles of a word of int4 codes are its columns 0, 4, 2, 6, 1, 5, 3 and 7. So one mask takes two neighbours as
// halves, and another four as bytes.

const int kKeyBlock = 64;    // the most positions that attention takes at a time
const int kPromptTile = 64;  // the rows of a prompt that are listed together, and the queries of a workgroup
const int kLogitParts = 32;  // the workgroups that search one row of logits
const int kNoActivation = -1;

// How the keys and values are stored.
const int kFloatCache = 0;
const int kBf16Cache = 1;
const int kFp8Cache = 2;

struct RotationView {
  Address matrix;  // or Walsh-Hadamard
  int size;
  int before;
  int after;
  int unused;
};

// An entry of a table of matrices. One of no rows is an expert on another rank.
struct MatrixView {
  Address codes;
  Address scales;
  Address zeros;
  Address bias;
  Address table;
  Address column_order;
  Address input_factors;
  RotationView input_rotation;
  RotationView output_rotation;
  int rows;
  int inputs;
  int cols;
  int kind;  // the pipeline that decodes it
  int groups;
  int group_shift;
  // A scale is its bits, extended by their sign, shifted and masked, and then read as a half or as a float.
  int scale_bits;
  int scale_shift;
  int scale_mask;
  int scale_is_half;
  // As bits. Were they constants, masking a code and setting these would take two instructions.
  int two_to_23;
  int halves_1024;
  float global_scale;
  float lift;  // a power of two that brings the weights into the range of halves
  int first_input;
  int first_output;
};

// Some of one expert's choices, as a run of the list that is sorted by expert.
struct ExpertBlock {
  int expert;
  int first;
  int count;
};

// Row r of the output comes from row r / divisor of the input, or from the one that row_map names.
struct ProductArgs {
  Address matrices;  // side by side or one for each expert, and in pairs if `paired`
  Address source;
  Address target;
  Address norm_weight;  // for the GEMV
  Address row_map;      // likewise
  Address row_scales;   // for the GEMM, whose input is halves
  Address experts;      // the GEMV's for each row; the GEMM's ExpertBlocks
  Address sorted;       // the rows that those blocks list
  Address factors;      // one for each row
  int source_stride;
  int target_stride;
  int rows;
  int divisor;
  int staged_rows;  // from one matrix's staged input to the next one's; kAbsent if the input is not staged
  int kind;         // matrices of another are left to another dispatch
  int paired;       // a gate and an up matrix
  int activation;
  int accumulate;
  int splits;  // of the columns, each with its own `rows` of the output, whose halves a pair then takes
  int normalizes;
  float epsilon;
};

// A LoraFactors, with its offsets in bytes.
struct FactorsView {
  Address a_offset;
  Address b_offset;
  int rank;
  int inputs;
  int outputs;
  int a_stride;
  int b_stride;
  int first_output;
};

struct LoraArgs {
  Address factors;  // [expert][count]
  Address slots;    // their addresses
  Address slot_of_row;
  Address experts;
  Address source;
  Address norm_weight;
  Address row_factors;
  Address lows;  // [row][count][max_rank]
  Address target;
  int source_stride;
  int target_stride;
  int divisor;
  int choices;  // rows for each of the step's
  int count;
  int max_rank;
  int normalizes;
  float epsilon;
};

struct StageArgs {
  Address matrices;
  Address source;
  Address target;
  Address norm_weight;
  Address row_map;
  Address row_scales;  // with these, the target is halves
  Address experts;
  int source_stride;
  int target_stride;
  int rows;
  int divisor;
  int table_step;
  int normalizes;
  float epsilon;
};

// target (+)= activation(gates, ups), each summed over its splits, and rotated if its matrix says so
struct CombineArgs {
  Address gates;
  Address ups;
  Address target;
  Address gate_matrices;
  Address up_matrices;
  Address experts;
  int gate_stride;
  int up_stride;
  int target_stride;
  int width;
  int rows;
  int splits;
  int activation;
  int accumulate;
};

// target = ((accumulate ? target : 0) + norm(source) * factor + bias) * scale, for each run of columns
struct NormArgs {
  Address source;
  Address target;  // without one, the run's squares times `factor` go to `means`
  Address weight;
  Address bias;
  Address scale;
  Address row_map;
  Address means;
  int source_stride;
  int target_stride;
  int means_stride;
  int run;
  int weight_stride;  // from one run to the next
  int normalizes;
  int centers;
  int accumulate;
  float epsilon;
  float factor;
};

struct RescaleArgs {
  Address source;
  Address target;
  Address offsets;
  Address factors;
  Address low;
  Address high;
  int source_stride;
  int target_stride;
  int width;
};

struct RowView {
  int token;
  int feed;  // or the token's place among those sampled
  int position;
  int first_row;  // of its sequence
  int end;        // the position after its sequence's last
  int segment;
  // Of its RowPlace.
  int ahead;
  int time_shift;
  int row_shift;
  int column_shift;
};

struct SequenceView {
  int first_row;
  int rows;
  int first_position;
  int absorbed;
  int snapshot_end;
  int kept_end;
};

struct PromptTile {
  int first_row;
  int rows;
};

struct StepView {
  Address rows;
  Address table_starts;  // [row][table], such that the entry for a position is position / kPageTokens further on
  Address pages;         // their addresses in the first plane
  int tables;
  int row_count;
};

struct EmbedArgs {
  Address table;
  Address rows;
  Address sampled;
  Address target;
  int target_stride;
  int key;
  int first_key;
  int accumulate;
  float scale;
};

struct PoolArgs {
  Address source;
  Address target;
  Address rows;
  Address output_rows;
  int source_stride;
  int width;
  int kind;
};

struct HeadNorm {
  Address weight;
  int enabled;
  float epsilon;
};

// An attention op. A page is [kv head][key, value][slot][stride] elements, and a latent one has only keys.
struct AttentionLayer {
  Address cache_offset;  // from a page's address
  Address peaks;         // the bits of the largest key and the largest value that the cache has ever taken
  Address frequencies;
  Address sinks;
  HeadNorm q_norm;
  HeadNorm k_norm;
  HeadNorm v_norm;
  int q_heads;
  int kv_heads;
  int head_dim;
  int value_dim;
  int stride;
  int latent_rank;
  int first_table;
  int part_heads;
  int written_heads;  // of keys and of values
  int by_axis;
  int sees_whole_images;
  int unused;
  // Columns of a projected row.
  int q_stride;
  int first_key;
  int first_value;
  int first_gate;  // or kAbsent
  int gate_head_stride;
  int gate_dim_stride;
  int sigmoid_gate;
  int mask;
  int span;
  int first_rotated;
  int pairs;
  int adjacent;
  int partner_offset;
  int norm_after_rotary;
  int temperature_period;
  int temperature_offset;
  float temperature_gain;
  float amplitude;
  float score_scale;
  float score_cap;
  float key_scale;
  float value_scale;
};

struct AttentionArgs {
  StepView step;
  Address layer;
  Address projected;
  Address latents;
  Address queries;  // [kv head][dim / 16][row][head of the group][16]: floats, or else halves with query_scales
  Address query_scales;
  Address items;     // the rows, or the PromptTiles, to attend for
  Address partials;  // [item][head][split]: the largest score and the sum of the weights, in a four; then the values
  Address arrivals;  // counts the splits that have ended, and is left as zeros
  Address target;    // which at first holds a latent layer's absorbed queries
  int projected_stride;
  int latents_stride;
  int target_stride;
  int splits;
};

struct RecurrentLayer {
  Address filters;
  Address filter_bias;
  Address log_rates;
  Address step_bias;
  Address skips;
  Address plane_bytes;
  HeadNorm norm;
  int delta;
  int key_heads;
  int value_heads;
  int key_dim;
  int value_dim;
  int taps;
  int sigmoid_gate;
  int by_key_head;
  int first_block;
  int block_floats;
  int slot_blocks;
  int planes;
  int head_tiles;
  int channel_stride;
  float min_step;
  float max_step;
};

struct RecurrentArgs {
  StepView step;
  Address layer;
  Address sequences;
  Address sequence_of_row;
  Address projected;
  Address gates;
  Address convolved;  // a row is the channels, and then a decay and a strength for each value head
  Address target;
  int projected_stride;
  int gates_stride;
  int target_stride;
};

struct RouteArgs {
  Address logits;
  Address selection_bias;
  Address expert_factors;
  Address matrices;
  Address experts;  // for each choice; kAbsent if it is on another rank
  Address weights;
  int logits_stride;
  int count;
  int top_k;
  int choices;  // of one row
  int softmax;
  int renormalize;
  int groups;
  int top_groups;
  float cap;
  float scale;
};

struct GroupArgs {
  Address experts;
  Address sorted;
  Address blocks;
  int choices;
  int count;  // of the experts
  int block_rows;
  int max_blocks;
};

struct MixArgs {
  Address results;
  Address experts;
  Address weights;
  Address shared_results;
  Address shared_logits;
  Address target;
  int results_stride;
  int shared_stride;
  int logits_stride;
  int target_stride;
  int width;
  int choices;
  int accumulate;
};

// Ranks exchange these by summing, so the token is a float. It is kNonFiniteLogits if any logit is not finite.
struct BestToken {
  float token;
  float logit;
};

struct BestArgs {
  Address logits;
  Address best;  // [row][rank][kLogitParts]
  int tokens;
  int first_token;
  int rank;
  int ranks;
  float cap;
};

// A SamplingRow.
struct RowTask {
  int logits_row;  // or kAbsent if the best token is enough
  int random_low;
  int random_high;
  int top_k;
  int first_edit;
  int edits;
  int first_mask_word;
  int given_token;
  int logprobs;
  int first_logprob;
  float temperature;
  float top_p;
  float min_p;
};

struct SampleArgs {
  Address logits;
  Address best;
  Address tasks;
  Address edits;
  Address masks;
  Address sampled;  // floats, for the next step
  Address results;
  Address top_logprobs;
  // With this, the best tokens become drafts, and the results are only those.
  Address first_draft;
  Address token_offsets;
  int vocab;
  int ranks;
};

struct ReadArgs {
  Address data;
  int pieces;
};

#ifdef __cplusplus
}  // namespace nibble::vulkan
#endif
