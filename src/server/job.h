#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/http/http.h"
#include "text/reply/reply_parser.h"

namespace nibble {

struct Prompt {
  std::vector<int32_t> tokens;
  std::string echo;  // what the response begins with
};

// A completion or chat request, checked and ready to run.
struct Job {
  std::string id;
  bool chat = false;
  Clock::time_point arrival;
  std::vector<Prompt> prompts;
  int samples = 1;
  std::vector<Request> requests;  // one for each choice: prompt * samples + sample

  // From tokens to text.
  bool skip_special_tokens = true;
  std::vector<int32_t> marker_tokens;
  std::vector<int32_t> end_tokens;
  std::vector<std::string> stop_strings;
  bool include_stop = false;
  int min_tokens = 0;
  ReplyRules reply_rules;
  bool include_reasoning = true;
  bool parallel_calls = true;

  // What the response holds.
  bool stream = false;
  bool final_usage = false;
  bool continuous_usage = false;
  bool cached_token_details = false;
  bool echo = false;
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  bool token_ids = false;
  bool tokens_as_ids = false;

  const Prompt& prompt_of(size_t choice) const { return prompts[choice / samples]; }
};

}  // namespace nibble
