#include "text/grammar/call_grammar.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/argument_rules.h"

namespace nibble {
namespace {

// One way to write a run of calls, as pieces of Lark. S is a little optional space.
struct CallForm {
  std::string_view open;
  std::string_view before_name;
  bool quoted_name = false;
  std::string_view name_end;           // what shows that a bare name is whole
  std::string_view before_name_again;  // empty if the name is written once
  std::string_view before_arguments;
  const PairSyntax* pairs = nullptr;  // or else the arguments are JSON
  std::string_view after_arguments;
  std::string_view joint;  // empty if there is only one call
  std::string_view close;
};

constexpr PairSyntax kKeyValuePairs{.before_key = "<arg_key>",
                                    .after_key = R"("</arg_key>" S? "<arg_value>")",
                                    .after_value = "</arg_value>",
                                    .joint = "S?"};
constexpr PairSyntax kParameterPairs{
    .before_key = "<parameter=", .after_key = R"(">")", .after_value = "</parameter>", .joint = "S?", .padding = "\n"};
constexpr PairSyntax kSeedPairs{
    .before_key = "<parameter=", .after_key = R"(">")", .after_value = "</parameter>", .joint = "S?"};
constexpr PairSyntax kInvokePairs{
    .before_key = "<parameter name=\"", .after_key = R"("\">")", .after_value = "</parameter>", .joint = "S?"};
constexpr PairSyntax kAtemPairs{.before_key = "<atem:parameter name=\"",
                                .after_key = R"("\">")",
                                .after_value = "</atem:parameter>",
                                .joint = "S?"};
constexpr PairSyntax kBracedPairs{.after_key = R"(":")", .joint = R"(",")", .quote = R"(<|"|>)"};
constexpr PairSyntax kPythonPairs{.after_key = R"("=")", .joint = R"("," S?)"};

constexpr CallForm json_form(std::string_view open, std::string_view joint, std::string_view close) {
  return {.open = open,
          .before_name = R"("{" S? ("\"type\"" ":" S? "\"function\"" "," S?)? "\"name\"" ":" S?)",
          .quoted_name = true,
          .before_arguments = R"("," S? ("\"arguments\"" | "\"parameters\"") ":" S?)",
          .after_arguments = R"(S? "}")",
          .joint = joint,
          .close = close};
}

constexpr CallForm kJsonList = json_form(R"("[" S?)", R"("," S?)", R"(S? "]")");

// What may follow the syntax's opener.
std::vector<CallForm> forms_of(const CallSyntax& syntax) {
  if (&syntax == &kKeyValueCalls) return {{.before_arguments = "S?", .pairs = &kKeyValuePairs}};
  if (&syntax == &kParameterCalls || &syntax == &kSeedCalls) {
    return {{.before_name = R"("<function=")",
             .before_arguments = R"(">" S?)",
             .pairs = syntax.tags.padded ? &kParameterPairs : &kSeedPairs,
             .after_arguments = R"(S? "</function>")"}};
  }
  if (&syntax == &kInvokeCalls) {
    return {{.before_name = R"("<invoke name=\"")",
             .before_arguments = R"("\">" S?)",
             .pairs = &kInvokePairs,
             .after_arguments = R"(S? "</invoke>")",
             .joint = "S?"}};
  }
  if (&syntax == &kSectionCalls) {
    return {{.before_name = R"("<|tool_call_begin|>" S? "functions.")",
             .name_end = R"(":")",
             .before_arguments = R"(/[0-9]{1,6}/ S? "<|tool_call_argument_begin|>" S?)",
             .after_arguments = R"(S? "<|tool_call_end|>")",
             .joint = "S?"}};
  }
  if (&syntax == &kPythonLineCalls) {
    return {{.name_end = "\"(\"", .pairs = &kPythonPairs, .after_arguments = "\")\"", .joint = "S"},
            json_form("", "S?", "")};
  }
  if (&syntax == &kNamedTurnCalls) return {{.name_end = R"("\n")", .joint = R"("<|assistant|>")"}};
  if (&syntax == &kBracedCalls) {
    return {{.before_name = R"("call:")",
             .before_arguments = R"("{")",
             .pairs = &kBracedPairs,
             .after_arguments = R"("}")"}};
  }
  if (&syntax == &kBareCalls) {
    return {json_form("", R"(";" S?)", ""),
            kJsonList,
            {.open = R"("[")",
             .name_end = "\"(\"",
             .pairs = &kPythonPairs,
             .after_arguments = "\")\"",
             .joint = R"("," S?)",
             .close = R"("]")"}};
  }
  if (&syntax == &kPrefixedCalls) {
    return {{.before_arguments = R"(("[CALL_ID]" /[a-zA-Z0-9]{9}/)? "[ARGS]")"}, kJsonList};
  }
  if (&syntax == &kFunctoolsCalls) return {json_form("", R"("," S?)", R"(S? "]")")};
  if (&syntax == &kSeparatedCalls) {
    return {{.before_name = R"("<｜tool▁call▁begin｜>")",
             .before_arguments = R"("<｜tool▁sep｜>")",
             .after_arguments = R"("<｜tool▁call▁end｜>")",
             .joint = "S?"},
            {.before_name = R"("<｜tool▁call▁begin｜>" "function" "<｜tool▁sep｜>")",
             .before_arguments = R"("\n```json" S?)",
             .after_arguments = R"(S? "```" "<｜tool▁call▁end｜>")",
             .joint = "S?"}};
  }
  return {json_form("", "", ""), kJsonList};
}

// The recipient stands after the channel, or before it.
constexpr std::array kHarmonyForms = {
    CallForm{.before_name = R"("<|channel|>commentary to=functions.")",
             .before_arguments = R"((" "? "<|constrain|>json" | " json")? "<|message|>")"},
    CallForm{.before_name = R"(" to=functions.")",
             .before_arguments = R"("<|channel|>commentary" (" "? "<|constrain|>json" | " json")? "<|message|>")"}};

// Each call is a message to its tool.
constexpr std::array kAddressedForms = {
    CallForm{.before_name = R"(" to=")",
             .name_end = R"("<|message|>")",
             .before_name_again = R"(S? "<atem:function_calls>" S? "<atem:invoke name=\"")",
             .before_arguments = R"("\">" S?)",
             .pairs = &kAtemPairs,
             .after_arguments = R"(S? "</atem:invoke>" S? "</atem:function_calls>")",
             .joint = R"("<|eom|><|start|>assistant")"}};

std::string name_of(const Json& tool) { return tool.at("function").at("name"); }

bool is_strict(const Json& tool) {
  const Json& function = tool.at("function");
  return function.contains("strict") && function["strict"] == true;
}

Json parameters_of(const Json& tool) {
  Json schema = tool.at("function").value("parameters", Json());
  if (schema.empty()) return {{"type", "object"}, {"additionalProperties", false}};
  if (schema.is_object() && !schema.contains("type")) schema["type"] = "object";
  return schema;
}

class CallWriter {
 public:
  CallWriter(const Json& tools, bool several) : tools_(tools), several_(several) {}

  bool several() const { return several_; }

  LarkRules& rules() { return rules_; }

  // The lexer takes the longest match and never goes back. So where free text competes with a call, the call must be
  // `fused` into one terminal up to its name; where JSON does, it must come in the same pieces as that.
  std::string calls(std::span<const CallForm> forms, bool fused = false) {
    Alternatives runs;
    for (const CallForm& form : forms) {
      Alternatives first;
      Alternatives next;
      for (const Json& tool : tools_) {
        const std::string head = fmt::format("{} {}", form.before_name, spell_name(form, tool));
        const std::string opening = fmt::format("{} {}", form.open, head);
        const std::string again = form.before_name_again.empty()
                                      ? ""
                                      : fmt::format("{} {}", form.before_name_again, lark_string(name_of(tool)));
        const std::string rest = rules_.rule(fmt::format("{} {} {} {}", again, form.before_arguments,
                                                         arguments(tool, form.pairs), form.after_arguments));
        first.push_back(fmt::format("{} {}", fused ? rules_.terminal(opening) : opening, rest));
        next.push_back(fmt::format("{} {}", head, rest));
      }
      const std::string more = form.joint.empty() || !several_ ? "" : fmt::format("({} {})*", form.joint, one_of(next));
      runs.push_back(fmt::format("{} {} {}", one_of(first), more, form.close));
    }
    return rules_.rule(one_of(runs));
  }

  // The texts that the parser could take for calls without an opener: a bracket and later a tool's name, or a name
  // and then a bracket.
  std::string bare_calls(bool named_first) const {
    Alternatives names;
    for (const Json& tool : tools_) names.push_back(lark_string(name_of(tool)));
    if (named_first) return fmt::format(R"((/\s*/ {} /\s*\{{/ {}))", one_of(names), kAnyText);
    return fmt::format(R"x((/\s*[\[{{]/ {0} (/["']/ {1} /["']/ | {1} S? "(") {0}))x", kAnyText, one_of(names));
  }

 private:
  static std::string spell_name(const CallForm& form, const Json& tool) {
    return fmt::format("{} {}", lark_string(form.quoted_name ? Json(name_of(tool)).dump() : name_of(tool)),
                       form.name_end);
  }

  std::string arguments(const Json& tool, const PairSyntax* pairs) {
    try {
      if (pairs == nullptr) {
        return rules_.rule(lark_json(is_strict(tool) ? parameters_of(tool) : Json{{"type", "object"}}));
      }
      return is_strict(tool) ? pair_rules(parameters_of(tool), *pairs, rules_) : free_pair_rules(*pairs, rules_);
    } catch (const Error& error) {
      fail("the tool '{}' cannot be enforced: {}", printable(name_of(tool), 100), error.what());
    }
  }

  const Json& tools_;
  bool several_;
  LarkRules rules_;
};

std::string harmony_calls(CallWriter& writer, bool amid_text) {
  std::string call = writer.calls(kHarmonyForms);
  if (!amid_text) return call;
  const std::string preamble = writer.rules().text_until(harmony_markers::kEnd);
  return fmt::format(R"(("<|channel|>commentary<|message|>" {} "<|start|>assistant")? {})", preamble, call);
}

std::string addressed_calls(CallWriter& writer, const MessageSyntax& messages, bool amid_text) {
  std::string calls = writer.calls(kAddressedForms, /*fused=*/true);
  if (!amid_text) return calls;
  return fmt::format("({} {} {})? {}", lark_string(messages.answer_header), writer.rules().text_until(messages.end),
                     lark_string(MessageSyntax::kNext), calls);
}

std::string marked_calls(CallWriter& writer, const CallSyntax& syntax, bool amid_text) {
  const std::vector<CallForm> forms = forms_of(syntax);
  Alternatives openers;
  for (const std::string_view opener : syntax.opens) {
    if (!opener.empty()) openers.push_back(lark_string(opener));
  }
  const std::string close = lark_string(syntax.close) + (syntax.may_be_bare ? "?" : "");
  const std::string body = fmt::format("S? {} S? {}", writer.calls(forms), close);
  if (!amid_text) {
    const std::string marked = fmt::format("(S? {} {}){}", one_of(openers), body, writer.several() ? "+ S?" : "");
    return syntax.may_be_bare ? fmt::format("{} | {}", marked, body) : marked;
  }

  LarkRules& rules = writer.rules();
  const auto call_after = [&](std::string_view text) {
    return fmt::format("{} {}", rules.lazy(fmt::format("{} {}", text, one_of(openers))), body);
  };
  const std::string any = rules.terminal(kAnyText);
  const std::string later = writer.several() ? fmt::format("({})* {}", call_after(any), any) : "";
  if (!syntax.may_be_bare) return fmt::format("{} | {} {}", any, call_after(any), later);
  const std::string prose = rules.terminal(fmt::format("{} & ~{}", any, writer.bare_calls(syntax.named_first)));
  return fmt::format("{} | {} {} | {} S? {}", prose, call_after(prose), later, writer.calls(forms, true), close);
}

}  // namespace

Grammar arguments_grammar(const Json& tool) { return json_grammar(parameters_of(tool)); }

Grammar call_list_grammar(const Json& tools, bool several) {
  // Each schema stays a document of its own, so that its references resolve.
  std::string calls;
  for (const Json& tool : tools) {
    const std::string head = fmt::format(R"({{"name": {}, "arguments": )", Json(name_of(tool)).dump());
    calls += fmt::format("{}{} {} \"}}\"\n", calls.empty() ? "call: " : "  | ", lark_string(head),
                         lark_json(parameters_of(tool)));
    check_grammar_size(calls.size());
  }
  return {fmt::format("start: \"[\" call {} \"]\"\n{}", several ? "(\", \" call)*" : "", calls)};
}

Grammar answer_or_calls_grammar(const std::optional<Grammar>& answer, const Json& tools, const Markup& markup,
                                bool several) {
  CallWriter writer(tools, several);
  const MessageSyntax* messages = markup.messages();
  std::string start;
  if (messages == nullptr) {
    start = marked_calls(writer, *markup.calls, !answer);
  } else {
    start = markup.harmony ? harmony_calls(writer, !answer) : addressed_calls(writer, *messages, !answer);
  }
  Grammar grammar{.lark = answer ? answer->lark : "",
                  .calls = fmt::format("start: {}\nS: /[ \\n]{{1,8}}/\n{}", start, writer.rules().text())};
  if (!answer && messages != nullptr) {
    // Nothing follows the final message, where a call would escape its schema.
    grammar.lark =
        fmt::format("start: TEXT | ended\nended[lazy]: TEXT {}\nTEXT: {}", lark_string(messages->end), kAnyText);
  }
  return grammar;
}

}  // namespace nibble
