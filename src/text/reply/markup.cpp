#include "text/reply/markup.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"
#include "base/strings.h"

namespace nibble {
namespace {

// A null syntax stands for Harmony.
template <class Syntax>
struct Known {
  const Syntax* syntax;
  std::vector<std::string_view> signs;  // any one, in a template or a vocabulary, shows that it is in use
  std::vector<std::string_view> parser_names;
};

// The more particular signs come first.
const std::vector<Known<CallSyntax>>& known_calls() {
  static const std::vector<Known<CallSyntax>> kKnown = {
      {nullptr, {harmony_markers::kChannel}, {"openai"}},
      {&kBracedCalls, {"<|tool_call>"}, {"gemma4"}},
      {&kKeyValueCalls, {"<arg_key>"}, {"poolside_v1", "glm45", "glm47"}},
      {&kParameterCalls, {"<parameter="}, {"qwen3_coder", "qwen3_xml"}},
      {&kHermesCalls, {"<tool_call>"}, {"hermes"}},
      {&kPrefixedCalls, {"[TOOL_CALLS]"}, {"mistral"}},
      {&kSeparatedCalls, {"<｜tool▁calls▁begin｜>"}, {"deepseek_v3", "deepseek_v31"}},
      {&kBareCalls,
       {"<|python_tag|>", "<|python_start|>", "ipython"},
       {"llama3_json", "llama4_json", "llama4_pythonic", "pythonic"}},
      {&kFunctoolsCalls, {"functools[", "<|tool_call|>"}, {"phi4_mini_json"}},
  };
  return kKnown;
}

const std::vector<Known<ReasoningSyntax>>& known_reasoning() {
  static const std::vector<Known<ReasoningSyntax>> kKnown = {
      {nullptr, {harmony_markers::kChannel}, {"openai_gptoss"}},
      {&kThoughtChannel, {"<channel|>"}, {"gemma4"}},
      {&kThinkTags, {"</think>", "<think>"}, {"deepseek_v3", "poolside_v1"}},
      {&kImpliedThinkTags, {}, {"qwen3", "deepseek_r1", "glm45", "glm47"}},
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

std::vector<int32_t> Markup::marker_tokens(const Tokenizer& tokenizer, bool with_calls) const {
  using namespace harmony_markers;
  std::vector<std::string_view> markers;
  if (harmony) markers = {kStart, kChannel, kConstrain, kMessage, kEnd, kCall, kReturn};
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
  if ((calls != nullptr && calls->syntax == nullptr) || (reasoning != nullptr && reasoning->syntax == nullptr)) {
    return {.harmony = true};
  }
  return {.reasoning = reasoning != nullptr ? reasoning->syntax : nullptr,
          .calls = calls != nullptr ? calls->syntax : nullptr};
}

ReplyStart reply_start(const Markup& markup, std::string_view prompt, std::string_view begun) {
  prompt = trim_right(prompt);
  if (markup.harmony) return prompt.ends_with("<|start|>assistant") ? ReplyStart::undecided : ReplyStart::content;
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
