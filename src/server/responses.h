#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "server/job.h"

namespace nibble {

// All of one choice, or what has been added to it since the last event.
struct Output {
  Reply reply;
  std::vector<ScoredToken> prompt_scores;
  std::vector<ScoredToken> tokens;
  std::string_view finish_reason;  // empty until the end
  std::variant<std::monostate, int32_t, std::string> stop_reason;
};

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t completion_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t reasoning_tokens = 0;
};

// Writes a job's results in the shapes of the OpenAI API.
class ResponseWriter {
 public:
  // With no tokenizer, tokens are written as their ids.
  ResponseWriter(const Job& job, std::string model_name, const Tokenizer* tokenizer);

  std::string whole(std::span<const Output> outputs, const Usage& usage);

  // Server-sent events. `usage` is that choice's so far.
  std::string events(size_t choice, const Output& output, const Usage& usage);
  std::string last_events(const Usage& usage) const;
  static std::string error_events(std::string_view error_body);

 private:
  struct Written {
    bool begun = false;
    size_t characters = 0;
    int calls = 0;
  };

  Json envelope(Json choices) const;
  Json usage_object(const Usage& usage) const;
  std::string token_name(int32_t token) const;
  Json completion_logprobs(size_t choice, const Output& output);
  Json chat_logprobs(const Output& output) const;
  Json prompt_logprobs(const Output& output) const;
  Json call_object(const std::string& name, const std::string& arguments) const;
  Json message(size_t choice, const Reply& reply) const;
  std::vector<Json> deltas(size_t choice, const Reply& reply);
  void add_choice_fields(size_t choice, const Output& output, Json& object);
  Json completion_choice(size_t choice, const Output& output);

  const Job& job_;
  std::string model_name_;
  const Tokenizer* tokenizer_;
  int64_t created_;
  std::vector<Written> written_;
};

// Letters and digits.
std::string random_id(size_t length);

}  // namespace nibble
