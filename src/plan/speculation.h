#pragma once

#include <optional>
#include <vector>

#include "models/model_spec.h"
#include "quant/encoding.h"

namespace nibble {

inline constexpr int kMaxDrafts = 32;

// How to draft: vLLM's --speculative-config. The plan settles the method and the number of drafts, if the flag did not.
struct Speculation {
  struct BatchDrafts {
    int first = 0;  // sequences
    int last = 0;
    int drafts = 0;
  };

  DraftMethod method = DraftMethod::none;
  int drafts = 0;  // the most for a sequence in a step
  std::vector<BatchDrafts> by_batch;
  bool adaptive = true;
  double synthetic_length = 0;  // if not 0, so many tokens a step are accepted whatever they are, for timing

  // The lengths of the matches that ngram and suffix look for.
  int shortest_match = 0;
  int longest_match = 0;
  double drafts_per_match = kMaxDrafts;  // for each token of the match
  int corpus_tokens = 0;                 // of finished replies

  // To quantize a drafter to.
  std::optional<CodeKind> layer_codes;
  std::optional<CodeKind> head_codes;
  int mask_token = 0;

  explicit operator bool() const { return method != DraftMethod::none; }
  bool looks_up() const { return method == DraftMethod::ngram || method == DraftMethod::suffix; }
  // The drafter pairs each position's state with the token after it.
  bool shifts_tokens() const { return method == DraftMethod::eagle3 || method == DraftMethod::mtp; }
  // Otherwise its first row is at the position of the last token, which the model has not computed yet.
  bool starts_at_state() const { return shifts_tokens() || method == DraftMethod::assistant; }
};

}  // namespace nibble
