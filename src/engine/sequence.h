#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "base/stopwatch.h"
#include "engine/cache/paged_cache.h"
#include "engine/request.h"
#include "engine/sampling/mask_workers.h"
#include "engine/sampling/penalties.h"
#include "engine/speculation/draft_policy.h"
#include "engine/speculation/lookup.h"

namespace nibble {

// What the choices of a request share.
struct RequestState {
  RequestId id = 0;
  Request request;  // its prompt and its filters have moved to the sequences
  Listener listener;
  int prompt_length = 0;
  Stopwatch since_arrival;

  // One choice computes the prompt for all.
  bool started = false;
  bool prefilled = false;
  int cached_tokens = 0;
  int scored = 0;  // positions whose logits have scored the next prompt token, once the step in flight is over
  std::vector<ScoredToken> prompt_scores;
};

// The Speculator's notes on a sequence.
struct DraftState {
  int wanted = 0;  // for the step that is being planned
  Acceptance acceptance;
  int state_row = kAbsent;  // the row that gave its last token, if that was in the last step
  TokenIndex index;
  std::optional<SaltKey> salt;
  std::vector<int32_t> proposal;  // from a lookup
};

// One choice of a request, on its way through the engine.
struct Sequence {
  std::shared_ptr<RequestState> shared;
  int choice = 0;
  uint64_t seed = 0;
  std::shared_ptr<TokenFilter> filter;  // or none
  PendingMask mask;                     // for the next token
  bool masks_started = false;
  bool mask_is_late = false;
  Penalties penalties;

  std::vector<int32_t> tokens;  // the prompt, and the output that has been committed
  int uncommitted = 0;          // further tokens, of steps in flight
  int output_row = 0;           // of the last of those, in its step
  bool done = false;
  DraftState drafting;
  // The embeddings of an image that its last chunk ended in.
  std::pair<ImageKey, std::shared_ptr<const std::vector<float>>> image;

  // The scheduler's.
  bool running = false;
  int adapter_slot = kAbsent;  // while it runs
  PageTables pages;
  int computed = 0;            // positions in the cache, once the step in flight is over
  int cached = 0;              // while it waits: positions that the prefix cache had at the last look
  int rows = 0;                // in the step that is being planned
  int drafts = 0;              // likewise, after those rows
  bool in_other_step = false;  // likewise: it decodes in another of a pipeline's steps
  std::optional<double> queue_seconds;

  const Request& request() const { return shared->request; }
  int prompt_length() const { return shared->prompt_length; }
  int generated() const { return static_cast<int>(tokens.size()) - prompt_length(); }
  int length() const { return static_cast<int>(tokens.size()) + uncommitted; }
  bool has_mask_by(std::chrono::steady_clock::time_point time) const {
    return mask.wait_until(time) == std::future_status::ready;
  }
  // Of the next step: its last token is on the way, or it could not use another yet.
  bool sits_out() const {
    return mask_is_late || in_other_step || (uncommitted > 0 && generated() + uncommitted >= request().max_tokens);
  }
  // Whether a token can be sampled only once the one before it is known.
  bool samples_in_order() const { return filter != nullptr || request().sampling.penalizes(); }
  bool scores_prompt() const { return request().prompt_logprobs && shared->scored < prompt_length() - 1; }
};

}  // namespace nibble
