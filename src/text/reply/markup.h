#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/reply/calls/call_syntax.h"
#include "text/tokenizer.h"

namespace nibble {

struct ReasoningSyntax {
  std::string_view open;
  std::string_view close;
  bool anywhere = false;  // otherwise only at the start of a reply
  bool may_skip_open = false;
  bool stays_in_content = false;  // between its markers, for clients that send back nothing else
  // What models also write.
  std::string_view other_open;
  std::string_view other_close;
  // Around the answer that follows reasoning.
  std::string_view answer_open;
  std::string_view answer_close;

  // The opener is a token or a phrase, which a word may follow.
  std::string_view open_token() const { return open.substr(0, open.find_last_of(">]:") + 1); }
  std::string_view label() const { return open.substr(open_token().size()); }
};

inline constexpr ReasoningSyntax kThinkTags{"<think>", "</think>"};
// An answer is held back until it is known not to be reasoning, so this is only for those who name such a parser.
inline constexpr ReasoningSyntax kImpliedThinkTags{.open = "<think>", .close = "</think>", .may_skip_open = true};
inline constexpr ReasoningSyntax kKeptThinkTags{.open = "<think>", .close = "</think>", .stays_in_content = true};
inline constexpr ReasoningSyntax kThinkThenResponse{
    .open = "<think>", .close = "</think>", .answer_open = "<response>", .answer_close = "</response>"};
inline constexpr ReasoningSyntax kSeedThinkTags{"<seed:think>", "</seed:think>"};
inline constexpr ReasoningSyntax kThoughtPhrases{.open = "Here is my thought process:",
                                                 .close = "Here is my response:",
                                                 .other_open = "Here's my thought process:",
                                                 .other_close = "Here's my response:"};
inline constexpr ReasoningSyntax kThinkBrackets{"[THINK]", "[/THINK]"};
inline constexpr ReasoningSyntax kThoughtChannel{.open = "<|channel>thought", .close = "<channel|>", .anywhere = true};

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

// Muse's messages have the same start, and a header that names their recipient: self, user or a tool.
namespace muse_markers {
inline constexpr std::string_view kEnd = "<|eom|>";
inline constexpr std::string_view kEndOfTurn = "<|eot|>";
}  // namespace muse_markers

// What the two formats of messages have in common.
struct MessageSyntax {
  static constexpr std::string_view kNext = "<|start|>assistant";

  std::string_view reasoning_header;
  std::string_view answer_header;
  std::string_view end;                       // of a message that another follows
  std::array<std::string_view, 2> last_ends;  // of the whole reply
};

// How a model marks its reasoning and its tool calls.
struct Markup {
  const ReasoningSyntax* reasoning = nullptr;
  const CallSyntax* calls = nullptr;
  bool harmony = false;    // in place of both
  bool addressed = false;  // Muse's messages: in place of `reasoning`, and around `calls`
  // What --tool-call-parser and --reasoning-parser call them.
  std::string_view call_parser = "none";
  std::string_view reasoning_parser = "none";

  bool has_calls() const { return calls != nullptr || harmony; }
  bool has_reasoning() const { return reasoning != nullptr || harmony || addressed; }
  // Null unless a reply is a series of messages.
  const MessageSyntax* messages() const;
  // What makes a model that is reasoning go on to its answer.
  std::string end_of_reasoning() const;
  // The added tokens that a parser must see, even if they are special.
  std::vector<int32_t> marker_tokens(const Tokenizer& tokenizer, bool with_calls) const;
};

// By vLLM's parser names where those are given, else from the markers in the template, else from the added tokens.
Markup choose_markup(std::string_view template_source, const Tokenizer* tokenizer, std::string_view tool_call_parser,
                     std::string_view reasoning_parser);

// Where a prompt leaves the model.
enum class ReplyStart : uint8_t { undecided, reasoning, content };

// `begun` is the text of the message that the reply continues, if it does.
ReplyStart reply_start(const Markup& markup, std::string_view prompt, std::string_view begun = "");
// That text, from a conversation's messages.
std::string final_message_text(const Json& messages);

}  // namespace nibble
