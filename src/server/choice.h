#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/job.h"
#include "server/responses.h"
#include "text/reply/detokenizer.h"

namespace nibble {

// Turns the engine's progress on one sequence into output: tokens to text, then stop strings, then markup.
class Choice {
 public:
  // With no tokenizer there is no text.
  Choice(const Job& job, size_t index, const Tokenizer* tokenizer);

  void add(Progress progress);
  // Gives what has been added since the last call.
  Output take_output();

  // A stop string finishes a choice before the engine knows.
  bool finished() const { return !finish_reason_.empty(); }
  std::string_view finish_reason() const { return finish_reason_; }
  const Usage& usage() const { return usage_; }

 private:
  void add_token(ScoredToken scored, bool stops);
  void add_text(const std::string& text);
  void add_reply(Reply reply);
  void finish(bool cut_short);

  const Job& job_;
  std::optional<Detokenizer> detokenizer_;
  StopStrings stops_;
  std::unique_ptr<ReplyParser> parser_;
  Output output_;
  Usage usage_;
  bool has_calls_ = false;
  std::string_view finish_reason_;
};

}  // namespace nibble
