#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "models/blocks.h"

// What a step's output rows want back. It reaches a device apart from the step, since penalties and masks depend on the
// tokens of the step before, which may still be running when this one is sent.
namespace nibble {

// A token's logit bias and penalties. edited_logit() in formulas.h applies them.
struct LogitEdit {
  int32_t token = 0;
  float bias = 0;
  float repetition_penalty = 1;
  float penalty = 0;  // for presence and frequency
};

// The filters mean what they do in a request. A row's result depends on no other row.
struct SamplingRow {
  float temperature = 0;  // 0 takes the best token
  float top_p = 1;
  int top_k = 0;
  float min_p = 0;
  uint64_t random = 0;
  int first_edit = 0;
  int edits = 0;                  // of distinct tokens
  int first_mask_word = kAbsent;  // a bit for each token of the vocabulary, lowest first; at least one is set
  int32_t given_token = kAbsent;  // is scored, and none is chosen
  int logprobs = kAbsent;         // asks for the token's score, and for so many of the likeliest tokens
  int first_logprob = 0;          // where those go
  bool wants_logits = false;

  constexpr bool changes_logits() const { return edits != 0 || first_mask_word != kAbsent; }
  // Otherwise the best token is enough, which costs much less.
  constexpr bool needs_all_logits() const {
    return temperature != 0 || changes_logits() || logprobs != kAbsent || wants_logits;
  }
};

struct Sampling {
  std::vector<SamplingRow> rows;  // one for each output row
  // Each of these belongs to one row. Only rank 0 needs them.
  std::vector<LogitEdit> edits;
  std::vector<uint32_t> masks;

  static auto fields(auto& sampling) { return std::tie(sampling.rows, sampling.edits, sampling.masks); }

  int top_logprobs() const {
    int count = 0;
    for (const SamplingRow& row : rows) count += row.logprobs == kAbsent ? 0 : row.logprobs;
    return count;
  }
};

inline constexpr int32_t kNonFiniteLogits = -1;

// Scores are those of the model's own logits, before any edit, mask or temperature.
struct SampledToken {
  int32_t token = 0;  // or kNonFiniteLogits. Of equal logits, the first token counts as the better
  float logprob = 0;
  int rank = 0;  // 1 is the likeliest
};

struct TopLogprob {
  int32_t token = 0;
  float logprob = 0;
};

struct StepOutput {
  std::span<const SampledToken> tokens;      // one for each output row
  std::span<const TopLogprob> top_logprobs;  // each row's, likeliest first
  std::span<const float> logits;             // [the rows that want them, vocab]
  std::span<const float> pooled;             // [output rows, width], in place of all else
};

}  // namespace nibble
