#pragma once

#include <cstdint>
#include <ctime>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/api/api.h"
#include "server/api/response/json_writer.h"

namespace nibble {

// What a request wants its response to hold.
struct OpenAiFormat {
  std::string model_name;
  bool stream = false;
  bool final_usage = false;
  bool continuous_usage = false;
  bool cached_token_details = false;
  bool echo = false;
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  bool token_ids = false;
  bool tokens_as_ids = false;
  bool function_call = false;  // in place of tool_calls
};

// In vLLM's shape.
std::string openai_error(const HttpError& error);

// The parts of a response that chat and completions share.
class OpenAiWriter : public ResponseWriter {
 public:
  std::string last_events(const Usage& usage) final;
  std::string error_events(const HttpError& error) final;

 protected:
  // `object` names the kind of the response, or of its chunks.
  OpenAiWriter(const Job& job, OpenAiFormat format, std::string_view object);

  // These write members of an object that is open.
  void write_envelope(JsonWriter& json, JsonWriter::Contents choices) const;
  void write_usage(JsonWriter& json, const Usage& usage) const;
  void write_ending(JsonWriter& json, const ChoiceOutput& output) const;
  void write_prompt_logprobs(JsonWriter& json, const ChoiceOutput& output) const;

  // With no tokenizer, its id.
  std::string token_name(int32_t token) const;
  // JSON has no minus infinity.
  static double finite(float logprob) { return logprob > -9999 ? logprob : -9999.0; }
  static std::span<const Candidate> likeliest(const ScoredToken& scored, int count);

  const OpenAiFormat& format() const { return format_; }
  const Tokenizer& tokenizer() const { return *tokenizer_; }
  const ReplyRules& rules() const { return rules_; }

 private:
  std::string id_;
  OpenAiFormat format_;
  std::string_view object_;
  const Tokenizer* tokenizer_;
  ReplyRules rules_;
  std::time_t created_ = std::time(nullptr);
};

}  // namespace nibble
