#pragma once

#include "backend/sampling.h"
#include "engine/sequence.h"

namespace nibble {

// Turns what requests ask for into a step's Sampling, a row at a time.
class SamplingBuilder {
 public:
  explicit SamplingBuilder(int vocab) : vocab_(vocab) {}

  const Sampling& sampling() const { return sampling_; }
  void clear();

  // The row's result will be ignored. It also takes the place of one that could not be added.
  void add_unused();
  void add_score(int32_t token, int alternatives);
  // `allowed` is as a TokenFilter gives it. Throws an Error, with no row added, if that leaves no token.
  // `ahead` is the number of drafts between the sequence's last token and this one.
  void add_next_token(Sequence& sequence, std::span<const uint32_t> allowed, int ahead = 0);

 private:
  void add(SamplingRow row, std::optional<int> alternatives);
  int add_mask(std::span<const uint32_t> allowed, std::span<const int32_t> forbidden);

  int vocab_;
  Sampling sampling_;
  int top_logprobs_ = 0;
  // After the last whole row.
  size_t edits_end_ = 0;
  size_t masks_end_ = 0;
};

}  // namespace nibble
