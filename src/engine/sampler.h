#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/step.h"
#include "engine/request.h"

namespace nibble {

// Everything but the logits that decides a sequence's next token.
struct Draw {
  const SamplingParams& sampling;
  std::span<const int32_t> tokens;  // the prompt, then the output so far
  int prompt_length = 0;
  uint64_t seed = 0;
  std::span<const uint32_t> allowed;   // as TokenFilter gives it
  std::span<const int32_t> forbidden;  // unless nothing else is allowed
};

// Whether it has penalties or a bias.
bool adjusts_logits(const SamplingParams& sampling);
bool is_greedy(const SamplingParams& sampling);
// What a device needs to sample from logits that nothing adjusts.
TokenDraw device_draw(const Draw& draw);

// Holds scratch memory, so each thread needs its own.
class Sampler {
 public:
  // The same draw gives the same token. Throws an Error if no token is allowed.
  int32_t sample(std::span<const float> logits, const Draw& draw);

  // With the `alternatives` likeliest tokens.
  ScoredToken score(std::span<const float> logits, int32_t token, int alternatives);

 private:
  void adjust(const Draw& draw);
  void forbid_unless_alone(std::span<const int32_t> tokens);
  int32_t pick(float floor, double target) const;

  std::vector<float> values_;
  std::vector<int32_t> seen_;
};

}  // namespace nibble
