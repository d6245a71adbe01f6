#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "text/grammar/grammar.h"
#include "text/reply/output_processor.h"
#include "text/templates/chat_template.h"

namespace nibble {

// A text, or else token ids.
struct Prompt {
  std::optional<std::string> text;
  std::vector<int32_t> tokens;
};

enum class ToolChoice : uint8_t { none, automatic, required, named };

// What a client wants generated, whichever API or command it came through.
struct GenerationRequest {
  // A conversation, or else prompts to continue.
  std::optional<Conversation> conversation;
  std::optional<std::string> chat_template;  // in place of the model's
  std::vector<Prompt> prompts;
  std::optional<bool> add_special_tokens;  // by default a template writes its own
  std::optional<int> truncate_to;          // tokens; -1 is as many as fit
  bool truncate_right = false;

  // The choices, sampling, stop tokens and the rest that pass straight on. Its prompt, its bounds on length and
  // its filters are unset.
  Request engine;
  std::optional<int> max_tokens;  // like the default, it is lowered to the room left
  int default_max_tokens = std::numeric_limits<int>::max();
  std::optional<int> min_tokens;
  bool ignore_eos = false;

  ToolChoice tool_choice = ToolChoice::none;  // among the conversation's tools
  std::string tool_name;                      // for ToolChoice::named
  std::optional<Grammar> grammar;             // binds an answer, and never a call
  std::vector<int32_t> allowed_tokens;        // empty allows all
  std::vector<std::string> bad_words;
  std::optional<int> reasoning_budget;

  OutputOptions output;

  const char* prompt_field = "prompt";  // what the client calls it, for its errors
};

// A request that has been checked and is ready to run. Its choices are numbered prompt by prompt.
struct PreparedRequest {
  std::vector<Prompt> prompts;    // all with tokens; a text stays only if it was given and not truncated
  std::vector<Request> requests;  // one for each prompt
  OutputRules rules;
};

}  // namespace nibble
