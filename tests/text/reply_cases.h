#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/utf8.h"
#include "text/printers.h"
#include "text/reply/reply_parser.h"

namespace nibble::testing {

inline const auto kTools = std::make_shared<const Json>(Json::parse(R"([
  {"function": {"name": "f", "parameters": {"$defs": {"Name": {"type": "string"}}, "properties": {
    "s": {"type": "string"}, "n": {"type": "integer"}, "list": {"type": "array"}, "ref": {"$ref": "#/$defs/Name"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}}},
  {"function": {"name": "g"}}])"));

using Kind = ReplyEvent::Kind;

// A reply's events, kind by kind.
struct Message {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;
};

inline bool operator==(const Reply& reply, const Message& message) {
  return reply.joined(Kind::reasoning) == message.reasoning && reply.joined(Kind::content) == message.content &&
         reply.calls() == message.calls;
}

inline void PrintTo(const Message& message, std::ostream* out) {
  *out << "reasoning [" << message.reasoning << "] content [" << message.content << "]";
  for (const ToolCall& call : message.calls) *out << " " << call.name << call.arguments;
}

struct Case {
  std::string_view sign;  // of the markup, as a template would show it
  std::string text;
  Message expected;
  std::string_view prompt_end = "<|start|>assistant";
};

inline const ToolCall kF{"f", R"({"s": "12", "n": 12})"};
inline const ToolCall kG{"g", "{}"};
inline constexpr std::string_view kTagged = "<tool_call> </think>";
inline constexpr std::string_view kKeyValue = "<tool_call> <arg_key> </think>";
inline constexpr std::string_view kParameters = "<tool_call> <parameter= </think>";
inline constexpr std::string_view kBraced = "<|tool_call> <channel|>";
inline constexpr std::string_view kBare = "ipython";
inline constexpr std::string_view kPrefixed = "[TOOL_CALLS] [THINK]";
inline constexpr std::string_view kHarmony = "<|channel|>";
inline constexpr std::string_view kSeparated = "<｜tool▁calls▁begin｜>";
inline constexpr std::string_view kFunctools = "functools[";
inline constexpr std::string_view kListed = "<|tool_call|> followed by <think></think> <response></response>";
inline constexpr std::string_view kPhrases = "Here is my thought process:";
inline constexpr std::string_view kEnclosed = "<TOOLCALL> </think>";
inline constexpr std::string_view kSection = "<|tool_calls_section_begin|> </think>";
inline constexpr std::string_view kSeed = "<seed:tool_call> <parameter= <seed:think>";
inline constexpr std::string_view kInvoke = "<minimax:tool_call> </think>";
inline constexpr std::string_view kPythonLines = "<function_calls>";
inline constexpr std::string_view kNamedTurns = "<|observation|>";
inline constexpr std::string_view kAddressed = "<atem:invoke";

inline ReplyRules rules_for(const Case& one) {
  const Markup markup = choose_markup(one.sign, nullptr, "", "");
  return {.markup = markup, .start = reply_start(markup, one.prompt_end), .tools = kTools};
}

inline Reply parse(const ReplyRules& rules, std::string_view text, std::mt19937* cuts = nullptr,
                   bool cut_short = false) {
  const auto parser = make_reply_parser(rules);
  const size_t longest = cuts != nullptr ? 1 + (*cuts)() % 24 : 0;
  Reply reply;
  std::string bytes;
  while (!text.empty()) {
    const std::string_view piece = text.substr(0, cuts != nullptr ? 1 + (*cuts)() % longest : text.size());
    text.remove_prefix(piece.size());
    reply += parser->push(take_whole_characters(bytes.append(piece)));
  }
  return reply += parser->finish(cut_short);
}

// Whole, and cut in many ways.
inline void expect_reply(const ReplyRules& rules, std::string_view text, const Message& expected) {
  SCOPED_TRACE(text);
  std::mt19937 random(1);
  const Reply whole = parse(rules, text);
  EXPECT_EQ(whole, expected);
  for (int round = 0; round < 30; ++round) ASSERT_EQ(parse(rules, text, &random), whole);
}

inline void expect_replies(const std::vector<Case>& cases) {
  for (const Case& one : cases) expect_reply(rules_for(one), one.text, one.expected);
}

}  // namespace nibble::testing
