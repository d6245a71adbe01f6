#pragma once

#include <cstdint>
#include <vector>

#include "base/stopwatch.h"
#include "engine/cache/paged_cache.h"
#include "engine/request.h"

namespace nibble {

// A request on its way through the engine.
struct Sequence {
  RequestId id = 0;
  Request request;  // its prompt has moved to `tokens`
  int choice = 0;
  std::shared_ptr<TokenFilter> filter;
  Listener listener;
  uint64_t seed = 0;
  Stopwatch since_arrival;

  std::vector<int32_t> tokens;
  int prompt_length = 0;
  bool awaits_token = false;  // from the step in flight
  bool done = false;

  PageClaim claim;
  int computed = 0;  // positions in the cache, once the step in flight is over
  int scored = 0;    // likewise, positions whose logits have scored the next prompt token
  bool started = false;
  Progress opening;  // gathers what the first Progress carries

  int generated() const { return static_cast<int>(tokens.size()) - prompt_length; }
  int length() const { return static_cast<int>(tokens.size()) + (awaits_token ? 1 : 0); }
  bool awaits_last_token() const { return awaits_token && generated() + 1 >= request.max_tokens; }
  bool scores_prompt() const { return request.prompt_logprobs && scored < prompt_length - 1; }
};

}  // namespace nibble
