#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace nibble {

// Turns generated tokens into text as they come, in whole characters.
class Detokenizer {
 public:
  // The special tokens in `kept` stay in the text even when the others are skipped.
  explicit Detokenizer(const Tokenizer& tokenizer, bool skip_special = true, std::vector<int32_t> kept = {});

  std::string push(int32_t token);
  // A character that was left incomplete, as U+FFFD.
  std::string finish();

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_;
  std::vector<int32_t> kept_;
  std::string partial_;
};

// Ends a text at the first stop string to be completed, and holds back what may be the beginning of one.
class StopStrings {
 public:
  StopStrings(std::vector<std::string> stops, bool include_stop);

  // While not `armed`, a completed stop string is ordinary text.
  std::string push(std::string_view text, bool armed = true);
  std::string finish();

  const std::optional<std::string>& hit() const { return hit_; }

 private:
  std::vector<std::string> stops_;
  bool include_stop_;
  std::string held_;
  std::optional<std::string> hit_;
};

}  // namespace nibble
