// Markup that models get wrong, and text that only looks like it.
#include "text/reply_cases.h"

namespace nibble::testing {
namespace {

using Texts = std::vector<std::string>;

const std::string kJsonF = R"({"name": "f", "arguments": {"s": "12", "n": 12}})";
const std::string kJsonG = R"({"name": "g", "arguments": {}})";
const std::string kTagsF =
    "<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n</function>";
const std::string kPairsF =
    "f<arg_key>s</arg_key><arg_value>12</arg_value><arg_key>n</arg_key><arg_value>12</arg_value>";

void expect_each(std::string_view sign, const Texts& texts, const Message& expected) {
  for (const std::string& text : texts) expect_reply(rules_for({sign}), text, expected);
}

void expect_text(std::string_view sign, const Texts& texts) {
  for (const std::string& text : texts) expect_reply(rules_for({sign}), text, {"", text});
}

TEST(ReplySlips, JsonCalls) {
  expect_each(kTagged,
              {kJsonF, kJsonF + "\n</tool_call>", "```json\n" + kJsonF + "\n```", "<tools>\n" + kJsonF + "\n</tools>",
               "{\n  \"name\": \"f\",\n  \"arguments\": {\"s\": \"12\", \"n\": 12}\n}",
               "<tool_call>\n```json\n" + kJsonF + "\n```\n</tool_call>", "<tool_call>{" + kJsonF + "}</tool_call>",
               "<tool_call>" + kJsonF + "}</tool_call></tool_call>", "<tool_call><tool_call>" + kJsonF + "<tool_call>",
               R"(<tool_call>{"function": )" + kJsonF + "}</tool_call>",
               R"(<tool_call>{"name": "f", "arguments": {"s": "12", "n": 12</tool_call>)",
               R"(<tool_call>{"name": "f", "arguments": {"s": "12", "n": 12})",
               R"(<tool_call>{"name": "f", "arguments": {"s": "12"}, "n": 12}</tool_call>)",
               R"(<tool_call>{"name": "functions.f", "s": "12", "n": 12}</tool_call>)",
               R"(<tool_call>f({"s": "12", "n": 12})</tool_call>)", "<tool_call>" + kTagsF + "</tool_call>"},
              {"", "", {kF}});
  expect_each(kTagged,
              {"<tool_call>" + kJsonF + "\n<tool_call>" + kJsonG + "</tool_call>",
               "<tool_call>" + kJsonF + "\n" + kJsonG + "</tool_call>",
               "<tool_call>" + kJsonF + "</tool_call>\n" + kJsonG + "</tool_call>"},
              {"", "", {kF, kG}});
  expect_each(kTagged, {"So. " + kJsonF + "</tool_call>", "<tool_call>" + kJsonF + "\nSo."}, {"", "So.", {kF}});
}

TEST(ReplySlips, ParameterTags) {
  expect_each(
      kParameters,
      {kTagsF, "<tool_call>" + kJsonF + "</tool_call>",
       "<tool_call>\n<function=f>\n<parameter=s>\n12\n<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>",
       "<tool_call><function=f><parameter=s>12<parameter=n>12</function></tool_call>",
       "<tool_call><function=f><parameter=s>12</parameter></parameter><parameter=n>12</parameter></tool_call>",
       R"(<tool_call><function name="f"><parameter name="s">12</parameter>< parameter = n>12</tool_call>)",
       "<tool_call>\n<function=f\n<parameter=s\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n"},
      {"", "", {kF}});
  expect_each(
      kParameters,
      {kTagsF + "\n<function=g>\n</function>", "<tool_call>" + kTagsF + "\n<tool_call><function=g></tool_call>"},
      {"", "", {kF, kG}});
  expect_each(kParameters, {"So.\n\n" + kTagsF + "\n</tool_call>", "So. " + kTagsF}, {"", "So.", {kF}});
  expect_each(kParameters,
              {"<tool_call><function=f><parameter=s>a</function></tool_call>\n<tool_call>" + kTagsF + "</tool_call>"},
              {"", "", {{"f", R"({"s": "a"})"}, kF}});
}

TEST(ReplySlips, KeyAndValueTags) {
  const std::string n = "<arg_key>n</arg_key><arg_value>12</arg_value></tool_call>";
  expect_each(
      kKeyValue,
      {kPairsF + "</tool_call>", "<tool_call>f<arg_key>s</arg_key>12</arg_value>" + n,
       "<tool_call>f<arg_key>s<arg_value>12</arg_value>" + n, "<tool_call>f<arg_key>s</arg_key><arg_value>12" + n,
       "<tool_call>fs</arg_key><arg_value>12</arg_value>" + n,
       "<tool_call>f s</arg_key><arg_value>12</arg_value>n</arg_key><arg_value>12</tool_call>",
       "<tool_call>f\n{\"s\": \"12\", \"n\": 12}</tool_call>"},
      {"", "", {kF}});
  expect_each(kKeyValue, {"<tool_call>" + kPairsF + "<tool_call>g</tool_call>"}, {"", "", {kF, kG}});
}

TEST(ReplySlips, GemmaCalls) {
  const std::string arguments = R"(s:<|"|>12<|"|>,n:12)";
  expect_each(kBraced,
              {"<|tool_call>call:f(" + arguments + ")<tool_call|>", R"(<|tool_call>call:f(s="12", n=12))",
               "<|tool_call>:f{" + arguments + "}<tool_call|>", "<|tool_call>f{" + arguments + "}<tool_call|>",
               "<|tool_call>call:f{" + arguments + "<tool_call|>", "<|tool_call>call:f(" + arguments + "}<tool_call|>",
               "call:f{" + arguments + "}", "<call>f{" + arguments + "}", "```tool_code\nf(s='12', n=12)\n```"},
              {"", "", {kF}});
  expect_each(kBraced, {"<|tool_call>call:f{s:New York,n:1}<tool_call|>"},
              {"", "", {{"f", R"({"s": "New York", "n": 1})"}}});
  expect_each(kBraced, {"So. call:g{}<tool_call|>", "So.\ncall:g{}", "So.<|tool_call>call:g<tool_call|>"},
              {"", "So.", {kG}});
}

TEST(ReplySlips, LlamaMistralAndDeepSeekCalls) {
  const std::string arguments = kF.arguments;
  expect_each(kBare, {"f(s='12', n=12)", "[f(s='12', n=12)", "<function=f>" + arguments + "</function>"},
              {"", "", {kF}});
  expect_each(kBare, {"So.\n" + kJsonF}, {"", "So.", {kF}});
  expect_each(kPrefixed,
              {"f[ARGS]" + arguments, "[TOOL_CALLS]f" + arguments, "[" + kJsonF + "]", "[TOOL_CALLS][" + kJsonF,
               R"([TOOL_CALLS][{"name": "f", "arguments": {"s": "12", "n": 12}])"},
              {"", "", {kF}});
  const std::string call = "<｜tool▁call▁begin｜>f<｜tool▁sep｜>" + arguments;
  expect_each(kSeparated,
              {call + "<｜tool▁call▁end｜>", "<｜tool▁calls▁begin｜>" + call + "<｜tool▁calls▁end｜>",
               "<｜tool_calls_begin｜>function<｜tool▁sep｜>f\n```json\n" + arguments + "\n```<｜tool▁calls▁end｜>"},
              {"", "", {kF}});
}

TEST(ReplySlips, HarmonyMessages) {
  const std::string thought = "<|channel|>analysis<|message|>hm";
  expect_each(
      kHarmony,
      {thought + "<|start|>assistant<|channel|>final<|message|>Yes.", thought + "<|channel|>final<|message|>Yes.",
       thought + "<|end|><|start|>assistant<|channel|>final Yes.<|return|>"},
      {"hm", "Yes."});
  expect_each(kHarmony,
              {"<|channel|>commentary to=functions.f <|constrain|>json" + kF.arguments,
               "<|channel|>commentary<|constrain|>functions.f<|message|>" + kF.arguments + "}",
               R"(<|channel|>commentary to=functions/f<|message|>{"s": "12", "n": 12}<|call|>)"},
              {"", "", {kF}});
  expect_each(kHarmony, {R"(<|channel|>commentary to=functions.f<|message|>{"list": [{}])"},
              {"", "", {{"f", R"({"list": [{}]})"}}});
}

TEST(ReplySlips, ReasoningMarkers) {
  expect_replies({{kTagged, "<think>\nhm</think></think>\nYes.", {"hm", "Yes."}, "<think>"},
                  {kTagged, "<think>Use <tool_call> so: <tool_call>" + kJsonG, {"Use <tool_call> so:", "", {kG}}},
                  {kBraced, "thought\nhm<channel|>Yes.", {"hm", "Yes."}},
                  {kBraced, "<|channel>\nhm<channel|>Yes.", {"hm", "Yes."}},
                  {kBraced, "<|channel>thought\nthought it<channel|>Yes.", {"thought it", "Yes."}},
                  {kBraced, "thought\nis a noun.", {"", "thought\nis a noun."}}});
}

TEST(ReplySlips, TextThatLooksLikeACallStaysText) {
  expect_text(kTagged, {"Send this:\n" + kJsonF, "So:\n```json\n" + kJsonF + "\n```", kJsonF + " is the call.",
                        R"({"name": "f"})", R"({"name": "h", "arguments": {}})", "f(n=1)",
                        R"({"name": "f", "description": "A tool", "parameters": {"type": "object"}})",
                        "Write <tool_call>" + kJsonG + " to call it."});
  expect_text(kParameters,
              {"Write `<function=g></function>` to call it.", "<function=h></function>", "```\n" + kTagsF + "\n```"});
  expect_text(kKeyValue, {"Use <tool_call> and </tool_call>.", "Use <tool_call>g to call.", "el" + kPairsF});
  expect_text(kBraced, {"The form is call:g{}", "recall:g{}<tool_call|>", "call:g{} calls it.", "call:h{}"});
  expect_text(kBare, {"f(x) = 1", "f(n=1) is a call.", "Send " + kJsonF, "[g]", R"({"name": "f", "age": 3})"});
  expect_text(kFunctools, {"import functools", "functools[0] is no list."});
}

TEST(ReplySlips, ACallWhoseMeaningIsNotPlainStaysText) {
  expect_text(kTagged, {R"(<tool_call>{"name": "f", "arguments": {"n": 1)",
                        R"(<tool_call>{"name": "f", "arguments": {"s": "a}}</tool_call>)",
                        R"(<tool_call>{"name": "f", "arguments": {"list": [1}, "n": 2}}</tool_call>)",
                        "<tool_call>{\"name\": \"f\"}\n\"arguments\": {\"n\": 2}}</tool_call>",
                        R"(<tool_call>{"name": "f" oops {"name": "g"}}</tool_call>)"});
  expect_text(kParameters, {"<tool_call><function=f>", "<tool_call><function=f><parameter=s>\nOs"});
  expect_text(kBraced, {"<|tool_call>call:f{s:a, b}<tool_call|>", "<|tool_call>call:f(s=name)<tool_call|>"});
  for (const std::string text : {"[TOOL_CALLS]g", R"([TOOL_CALLS]f[ARGS]{"list": [1])"}) {
    EXPECT_EQ(parse(rules_for({kPrefixed}), text, nullptr, true), (Message{"", text}));
  }
}

TEST(ReplySlips, AValueKeepsTheTagsThatItHolds) {
  expect_each(kKeyValue,
              {"<tool_call>f<arg_key>s</arg_key><arg_value></tool_call><tool_call>g</arg_value></tool_call>"},
              {"", "", {{"f", R"({"s": "</tool_call><tool_call>g"})"}}});
  for (const std::string value :
       {"Use <parameter=n> here", "a</function></tool_call>b", "<function=g> </parameter> b"}) {
    expect_reply(rules_for({kParameters}),
                 "<tool_call><function=f><parameter=s>\n" + value + "\n</parameter></function></tool_call>",
                 {"", "", {{"f", R"({"s": ")" + value + "\"}"}}});
  }
}

TEST(ReplySlips, ACallOfAStrictToolNeedsTheOpenerThatItsGrammarKnows) {
  ReplyRules rules = rules_for({kParameters});
  rules.tools = std::make_shared<const Json>(Json::parse(R"([{"function": {"name": "g", "strict": true}}])"));
  expect_reply(rules, "<function=g></function>", {"", "<function=g></function>"});
  expect_reply(rules, "<tool_call><function=g></function>", {"", "", {kG}});
}

TEST(ReplySlips, OrdinaryTextIsNotHeldBack) {
  for (const std::string_view sign : {kTagged, kParameters, kBraced, kPrefixed, kFunctools}) {
    for (const std::string text : {R"({"name": "Ada",)", "```json\n[1", "I call: me, functools <function=h>."}) {
      EXPECT_EQ(make_reply_parser(rules_for({sign}))->push(text), (Message{"", text}));
    }
  }
}

}  // namespace
}  // namespace nibble::testing
