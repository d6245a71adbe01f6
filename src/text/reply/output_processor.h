#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/request.h"
#include "text/reply/detokenizer.h"
#include "text/reply/reply_parser.h"

namespace nibble {

// What a request asks of its output.
struct OutputOptions {
  bool skip_special_tokens = true;
  std::vector<std::string> stop_strings;
  bool include_stop = false;
  bool include_reasoning = true;
  bool parallel_calls = true;
  bool keep_tokens = false;  // in ChoiceOutput, for their ids or their log-probabilities
};

// Those options, with what follows from the model and the prompt.
struct OutputRules {
  OutputOptions options;
  const Tokenizer* tokenizer = nullptr;  // with none there is no text
  std::vector<int32_t> marker_tokens;
  std::vector<int32_t> end_tokens;
  int min_tokens = 0;
  ReplyRules reply;
};

// All of one choice, or what has been added to it since it was last taken.
struct ChoiceOutput {
  Reply reply;
  std::vector<ScoredToken> prompt_scores;
  std::vector<ScoredToken> tokens;
};

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t reasoning_tokens = 0;
};

// Turns the engine's progress on one choice into its reply: tokens to text, then stop strings, then markup.
class OutputProcessor {
 public:
  // The rules must outlive it.
  OutputProcessor(const OutputRules& rules, int64_t prompt_tokens);

  // Any progress but an error.
  void add(Progress progress);
  ChoiceOutput take() { return std::exchange(output_, {}); }

  // A stop string or a broken call finishes a choice before the engine knows.
  std::optional<FinishReason> finish_reason() const { return finish_reason_; }
  const Usage& usage() const { return usage_; }

 private:
  void add_token(ScoredToken scored, bool stops);
  void add_text(const std::string& text);
  void add_events(const Reply& reply);
  void finish(ReplyEnd end);
  bool hides_calls() const { return calls_ > 1 && !rules_.options.parallel_calls; }

  const OutputRules& rules_;
  std::optional<Detokenizer> detokenizer_;
  StopStrings stops_;
  std::unique_ptr<ReplyParser> parser_;
  ChoiceOutput output_;
  Usage usage_;
  int calls_ = 0;
  bool has_reasoning_ = false;
  bool broke_off_ = false;  // in the middle of a call
  std::optional<FinishReason> finish_reason_;
};

}  // namespace nibble
