#pragma once

#include "backend/cuda/kernels/launcher.h"
#include "backend/cuda/kernels/views.h"
#include "backend/sampling.h"

// From logits to tokens. Ranks exchange things by all-reduce, each giving zeros in the others' places, so tokens travel
// as floats, which hold them exactly.
namespace nibble::cuda {

// A rank's first token with its largest logit, or kNonFiniteLogits if any of them is not finite.
struct BestToken {
  float token = 0;
  float logit = 0;
};

// What the blocks that share a row of logits have found so far. It starts as zeros, and is left so.
struct BestSoFar {
  unsigned long long packed = 0;  // NOLINT(google-runtime-int): the type that atomicMax takes
  uint32_t blocks_done = 0;
};

// One rank's part of the vocabulary.
struct LogitShard {
  Rows logits;
  int first_token = 0;
  int tokens = 0;
  int rank = 0;
  int ranks = 1;
};

struct Argmax {
  LogitShard shard;
  float cap = 0;
  BestSoFar* so_far = nullptr;
  BestToken* best = nullptr;  // [rows, ranks]
};

// Also caps the logits, in place.
void find_best(Launcher& launcher, const Argmax& argmax, int rows);

struct DraftChoice {
  const BestToken* best = nullptr;
  int ranks = 1;
  const float* token_offsets = nullptr;
  const int32_t* first_draft = nullptr;
  // By the drafts' numbers.
  float* on_gpu = nullptr;
  int32_t* on_host = nullptr;
};

// Every rank comes to the same, as they only compare numbers.
void choose_drafts(Launcher& launcher, const DraftChoice& choice, int rows);

struct RowTask {
  SamplingRow row;
  int logits_row = kAbsent;  // where all its logits are, if it needs them
};

// Puts the shard in its columns of each row that needs all the logits, and zeros in the rest.
void spread_logits(Launcher& launcher, const LogitShard& shard, const RowTask* tasks, const Rows& whole, int rows);

struct SampleArgs {
  Rows logits;  // whole rows, which end as they began
  const BestToken* best = nullptr;
  int ranks = 1;
  const RowTask* tasks = nullptr;  // null if every row wants only its best token
  LogitEdit* edits = nullptr;      // are used up
  const uint32_t* masks = nullptr;
  float* sampled = nullptr;  // the tokens, for the next step
  SampledToken* results = nullptr;
  TopLogprob* top_logprobs = nullptr;
};

void sample_tokens(Launcher& launcher, const SampleArgs& args, int rows);

}  // namespace nibble::cuda
