#include "text/reply/markup.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "base/strings.h"

namespace nibble {
namespace {

constexpr MessageSyntax kHarmonyMessages{.reasoning_header = "<|channel|>analysis<|message|>",
                                         .answer_header = "<|channel|>final<|message|>",
                                         .end = harmony_markers::kEnd,
                                         .last_ends = {harmony_markers::kCall, harmony_markers::kReturn}};
constexpr MessageSyntax kAddressedMessages{.reasoning_header = " to=self<|message|>",
                                           .answer_header = " to=user<|message|>",
                                           .end = muse_markers::kEnd,
                                           .last_ends = {muse_markers::kEndOfTurn}};

constexpr Markup kHarmony{.harmony = true, .call_parser = "openai", .reasoning_parser = "openai_gptoss"};
constexpr Markup kMuse{.calls = &kAtemCalls, .addressed = true, .call_parser = "muse", .reasoning_parser = "muse"};

template <class Syntax>
struct Known {
  const Syntax* syntax;
  std::vector<std::string_view> signs;  // any one, in a template or a vocabulary, shows that it is in use
  std::vector<std::string_view> parser_names;
  const Markup* whole = nullptr;  // in place of the syntax, where calls and reasoning cannot be chosen apart
};

// The more particular signs come first.
const std::vector<Known<CallSyntax>>& known_calls() {
  static const std::vector<Known<CallSyntax>> kKnown = {
      {nullptr, {"<atem:invoke"}, {"muse", "muse_glimmer"}, &kMuse},
      {nullptr, {harmony_markers::kChannel}, {"openai"}, &kHarmony},
      {&kBracedCalls, {"<|tool_call>"}, {"gemma4"}},
      {&kKeyValueCalls, {"<arg_key>"}, {"poolside_v1", "glm45", "glm47"}},
      {&kSeedCalls, {"<seed:tool_call>"}, {"seed_oss"}},
      {&kInvokeCalls, {"<minimax:tool_call>"}, {"minimax_m2"}},
      {&kParameterCalls, {"<parameter="}, {"qwen3_coder", "qwen3_xml", "granite_toolcall_parser"}},
      {&kHermesCalls, {"<tool_call>"}, {"hermes", "qwen3_json", "granite4"}},
      {&kSectionCalls, {"<|tool_calls_section_begin|>"}, {"kimi_k2"}},
      {&kEnclosedListCalls, {"<TOOLCALL>"}, {"nemotron_json"}},
      {&kListedCalls, {"<|tool_call|> followed by"}, {"granite"}},
      {&kPythonLineCalls, {"<function_calls>"}, {"olmo3"}},
      {&kPrefixedCalls, {"[TOOL_CALLS]"}, {"mistral"}},
      {&kSeparatedCalls, {"<｜tool▁calls▁begin｜>"}, {"deepseek_v3", "deepseek_v31"}},
      {&kBareCalls,
       {"<|python_tag|>", "<|python_start|>", "ipython"},
       {"llama3_json", "llama4_json", "llama4_pythonic", "pythonic"}},
      {&kFunctoolsCalls, {"functools[", "<|tool_call|>"}, {"phi4_mini_json"}},
      {&kNamedTurnCalls, {"<|observation|>"}, {"glm4"}},
  };
  return kKnown;
}

const std::vector<Known<ReasoningSyntax>>& known_reasoning() {
  static const std::vector<Known<ReasoningSyntax>> kKnown = {
      {nullptr, {"to=self<|message|>"}, {"muse", "muse_glimmer"}, &kMuse},
      {nullptr, {harmony_markers::kChannel}, {"openai_gptoss"}, &kHarmony},
      {&kThoughtChannel, {"<channel|>"}, {"gemma4"}},
      {&kSeedThinkTags, {kSeedThinkTags.open}, {"seed_oss"}},
      {&kThoughtPhrases, {kThoughtPhrases.open}, {"granite"}},
      {&kThinkThenResponse, {"<response></response>"}, {"think_response"}},
      {&kThinkTags,
       {"</think>", "<think>"},
       {"think", "deepseek_v3", "poolside_v1", "kimi_k2", "nemotron_v3", "granite_thinking_parser"}},
      {&kImpliedThinkTags, {}, {"qwen3", "deepseek_r1", "glm45", "glm47", "minimax_m2", "olmo3"}},
      {&kKeptThinkTags, {}, {"minimax_m2_append_think"}},
      {&kThinkBrackets, {"[THINK]"}, {"mistral"}},
  };
  return kKnown;
}

template <class Syntax>
const Known<Syntax>* find_by_name(const std::vector<Known<Syntax>>& table, std::string_view name,
                                  std::string_view flag) {
  std::string names = "none";
  for (const Known<Syntax>& known : table) {
    for (const std::string_view candidate : known.parser_names) {
      if (candidate == name) return &known;
      names.append(", ").append(candidate);
    }
  }
  if (name == "none") return nullptr;
  fail_usage("{} {} is not known. Leave the flag out to choose from the model, or give one of: {}", flag,
             printable(name), names);
}

template <class Syntax>
const Known<Syntax>* find_by_signs(const std::vector<Known<Syntax>>& table, std::string_view source,
                                   const Tokenizer* tokenizer) {
  for (const bool in_template : {true, false}) {
    const auto present = [&](std::string_view sign) {
      return in_template ? contains(source, sign) : tokenizer != nullptr && tokenizer->find_added(sign).has_value();
    };
    for (const Known<Syntax>& known : table) {
      if (std::ranges::any_of(known.signs, present)) return &known;
    }
  }
  return nullptr;
}

// The name that was given, or else its first.
template <class Syntax>
std::string_view parser_name(const Known<Syntax>* known, std::string_view given) {
  if (known == nullptr) return "none";
  const auto found = std::ranges::find(known->parser_names, given);
  return found != known->parser_names.end() ? *found : known->parser_names.front();
}

// An opener elsewhere in the prompt, or in the middle of an answer, is only talk of one.
bool continues_reasoning(const ReasoningSyntax& syntax, std::string_view prompt, std::string_view begun) {
  const size_t close = begun.rfind(syntax.close);
  if (syntax.anywhere) {
    const size_t open = begun.rfind(syntax.open_token());
    if (open != std::string_view::npos) return close == std::string_view::npos || close < open;
  }
  if (close != std::string_view::npos) return false;
  if (begun.starts_with(syntax.open)) return true;
  // The template may have opened it.
  return prompt.ends_with(begun) && trim_right(prompt.substr(0, prompt.size() - begun.size())).ends_with(syntax.open);
}

}  // namespace

const MessageSyntax* Markup::messages() const {
  if (harmony) return &kHarmonyMessages;
  return addressed ? &kAddressedMessages : nullptr;
}

std::string Markup::end_of_reasoning() const {
  const MessageSyntax* syntax = messages();
  if (syntax == nullptr) return std::string(reasoning->close);
  return fmt::format("{}{}{}", syntax->end, MessageSyntax::kNext, syntax->answer_header);
}

std::vector<int32_t> Markup::marker_tokens(const Tokenizer& tokenizer, bool with_calls) const {
  using namespace harmony_markers;
  std::vector<std::string_view> markers;
  if (harmony) markers = {kStart, kChannel, kConstrain, kMessage, kEnd, kCall, kReturn};
  if (addressed) markers = {kStart, kMessage, muse_markers::kEnd, muse_markers::kEndOfTurn};
  if (reasoning != nullptr) {
    markers.push_back(reasoning->open_token());
    markers.push_back(reasoning->close);
  }
  if (calls != nullptr && with_calls) {
    markers.push_back(calls->close);
    markers.insert(markers.end(), calls->opens.begin(), calls->opens.end());
    markers.insert(markers.end(), calls->other_opens.begin(), calls->other_opens.end());
    markers.insert(markers.end(), calls->other_closes.begin(), calls->other_closes.end());
    markers.insert(markers.end(), calls->inner_markers.begin(), calls->inner_markers.end());
  }
  std::vector<int32_t> tokens;
  for (const std::string_view marker : markers) {
    if (const auto token = tokenizer.find_added(marker)) tokens.push_back(*token);
  }
  return tokens;
}

Markup choose_markup(std::string_view template_source, const Tokenizer* tokenizer, std::string_view tool_call_parser,
                     std::string_view reasoning_parser) {
  const auto choose = [&](const auto& table, std::string_view name, std::string_view flag) {
    return name.empty() ? find_by_signs(table, template_source, tokenizer) : find_by_name(table, name, flag);
  };
  const auto* calls = choose(known_calls(), tool_call_parser, "--tool-call-parser");
  const auto* reasoning = choose(known_reasoning(), reasoning_parser, "--reasoning-parser");
  if (calls != nullptr && calls->whole != nullptr) return *calls->whole;
  if (reasoning != nullptr && reasoning->whole != nullptr) return *reasoning->whole;
  return {.reasoning = reasoning != nullptr ? reasoning->syntax : nullptr,
          .calls = calls != nullptr ? calls->syntax : nullptr,
          .call_parser = parser_name(calls, tool_call_parser),
          .reasoning_parser = parser_name(reasoning, reasoning_parser)};
}

ReplyStart reply_start(const Markup& markup, std::string_view prompt, std::string_view begun) {
  prompt = trim_right(prompt);
  if (markup.messages() != nullptr) {
    return prompt.ends_with(MessageSyntax::kNext) ? ReplyStart::undecided : ReplyStart::content;
  }
  if (markup.reasoning == nullptr || prompt.ends_with(markup.reasoning->close)) return ReplyStart::content;
  if (!trim(begun).empty()) {
    return continues_reasoning(*markup.reasoning, prompt, trim(begun)) ? ReplyStart::reasoning : ReplyStart::content;
  }
  return prompt.ends_with(markup.reasoning->open) ? ReplyStart::reasoning : ReplyStart::undecided;
}

std::string final_message_text(const Json& messages) {
  if (messages.empty() || !messages.back().contains("content")) return "";
  const Json& content = messages.back()["content"];
  if (content.is_string()) return content;
  std::string text;
  for (const Json& part : content) {
    if (part.contains("text") && part["text"].is_string()) text += part["text"].get_ref<const std::string&>();
  }
  return text;
}

}  // namespace nibble
