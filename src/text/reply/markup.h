#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "text/reply/call_syntax.h"
#include "text/tokenizer.h"

namespace nibble {

struct ReasoningSyntax {
  std::string_view open;
  std::string_view close;
  bool anywhere = false;  // otherwise only at the start of a reply
};

// In the Harmony format a reply is a series of messages, each with a header that names its channel.
namespace harmony_markers {
inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
inline constexpr std::string_view kCall = "<|call|>";
inline constexpr std::string_view kReturn = "<|return|>";
}  // namespace harmony_markers

// How a model marks its reasoning and its tool calls.
struct Markup {
  const ReasoningSyntax* reasoning = nullptr;
  const CallSyntax* calls = nullptr;
  bool harmony = false;  // in place of both

  bool has_calls() const { return calls != nullptr || harmony; }
  bool has_reasoning() const { return reasoning != nullptr || harmony; }
  // The added tokens that a parser must see, even if they are special.
  std::vector<int32_t> marker_tokens(const Tokenizer& tokenizer, bool with_calls) const;
};

// By vLLM's parser names where those are given, else from the markers in the template, else from the added tokens.
Markup choose_markup(std::string_view template_source, const Tokenizer* tokenizer, std::string_view tool_call_parser,
                     std::string_view reasoning_parser);

// Where a prompt leaves the model.
enum class ReplyStart : uint8_t { undecided, reasoning, content };

ReplyStart reply_start(const Markup& markup, std::string_view prompt);

}  // namespace nibble
