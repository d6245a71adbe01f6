#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <random>

#include "base/utf8.h"
#include "text/reply_cases.h"

namespace nibble::testing {
namespace {

std::vector<Case> cases() {
  return {
      {"", " <think>plain</think> \n", {"", " <think>plain</think> \n"}},
      {kTagged, "\n a < b <tool \n", {"", "\n a < b <tool \n"}},
      {kTagged, "<think>\nhm\n\nso\n</think>\n\nUse <think> tags.", {"hm\n\nso", "Use <think> tags."}},
      {kTagged, "<think>never closed ", {"never closed", ""}},
      {kTagged, "hm</think>yes", {"hm", "yes"}, "<think>\n"},
      {kTagged, "</think>yes", {"", "yes"}, "</think>"},
      {kTagged,
       "Wait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": "
       "{\"s\":\"12\",\"n\":12}}\n</tool_call>\n<tool_call>{\"name\": \"g\"}</tool_call>\n",
       {"", "Wait.", {kF, kG}}},
      {kTagged,
       R"(<tool_call>{"arguments": {"s": "</tool_call> \ud83d\ude42\d"}, "name": "f"})",
       {"", "", {{"f", R"({"s": "</tool_call> 🙂\\d"})"}}}},
      {kTagged,
       R"(<tool_call>{"name": "f", "argu</tool_call><tool_call>{"name": "g"}</tool_call>)",
       {"", R"(<tool_call>{"name": "f", "argu</tool_call>)", {kG}}},
      {kTagged,
       R"(<think>I could <tool_call>{"name": "g"}</tool_call> but</think>No.)",
       {R"(I could <tool_call>{"name": "g"}</tool_call> but)", "No."}},
      {kTagged, R"(<think>Call it. <tool_call>{"name": "g"}</tool_call>)", {"Call it.", "", {kG}}},
      {kKeyValue,
       "hm</think><tool_call>f<arg_key>s</arg_key><arg_value>12</arg_value><arg_key>n</arg_key><arg_value>12</"
       "arg_value></tool_call><tool_call>g</tool_call>",
       {"hm", "", {kF, kG}},
       "<think>"},
      {kKeyValue,
       "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value> "
       "a</arg_value>b</tool_call>\n</arg_value>\n<arg_key>list</arg_key>\n<arg_value>[1, "
       "\"é\"]</arg_value>\n</tool_call>",
       {"", "", {{"f", R"({"s": " a</arg_value>b</tool_call>\n", "list": [1, "é"]})"}}}},
      {kKeyValue,
       "<tool_call>f<arg_key>maybe</arg_key><arg_value>null</arg_value><arg_key>ref</arg_key><arg_value>true</"
       "arg_value><arg_key>n</arg_key><arg_value>many</arg_value><arg_key>new</arg_key><arg_value>1.5</arg_value></"
       "tool_call>",
       {"", "", {{"f", R"({"maybe": null, "ref": "true", "n": "many", "new": 1.5})"}}}},
      {kKeyValue, "A call begins with <tool_call> here", {"", "A call begins with <tool_call> here"}},
      {kParameters,
       "<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n</function>\n</"
       "tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
       {"", "", {kF, kG}}},
      {kParameters,
       "<tool_call><function=f><parameter=s>\n\n  x\n\n</parameter></function></tool_call>",
       {"", "", {{"f", R"({"s": "\n  x\n"})"}}}},
      {kBraced,
       "<|channel>thought\nhm\n<channel|><|tool_call>call:f{s:<|\"|>12<|\"|>,n:12}<tool_call|><|tool_call>call:g{}<"
       "tool_call|>",
       {"hm", "", {kF, kG}}},
      {kBraced,
       R"(<|tool_call>call:f{list:[{a b:true},null,-1e3],s:<|"|>"},\n<|"|>}<tool_call|>)",
       {"", "", {{"f", R"({"list": [{"a b": true}, null, -1000.0], "s": "\"},\\n"})"}}}},
      {kBraced, "hm<channel|>one<|channel>thought\n<channel|>two", {"hm", "onetwo"}, "<|channel>thought\n"},
      {kBare,
       R"({"name": "f", "parameters": {"s": "12", "n": 12}}; {"name": "g", "parameters": {}})",
       {"", "", {kF, kG}}},
      {kBare, R"(<|python_tag|>{"type": "function", "name": "g", "parameters": {}})", {"", "", {kG}}},
      {kBare, " [f(s='12', n=12), g()]", {"", "", {kF, kG}}},
      {kBare,
       R"x(Sure.<|python_start|>[f(list=[True, None, (1,)], s="a)\"")]<|python_end|>)x",
       {"", "Sure.", {{"f", R"({"list": [true, null, [1]], "s": "a)\""})"}}}},
      {kBare, R"({"name": "Ada"})", {"", R"({"name": "Ada"})"}},
      {kBare, "[1] is a note", {"", "[1] is a note"}},
      {kPrefixed,
       R"([TOOL_CALLS] [{"name": "f", "arguments": {"s": "12", "n": 12}}, {"name": "g", "arguments": "{}"}])",
       {"", "", {kF, kG}}},
      {kPrefixed,
       R"([THINK]hm[/THINK]So[TOOL_CALLS]f[ARGS]{"s": "12", "n": 12}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{})",
       {"hm", "So", {kF, kG}}},
      {kFunctools, R"(functools[{"name": "f", "arguments": {"s": "12", "n": 12}}, {"name": "g"}])", {"", "", {kF, kG}}},
      {kFunctools,
       R"(So <|tool_call|>[{"name": "f", "parameters": {"list": [1]}}]<|/tool_call|> Done.)",
       {"", "SoDone.", {{"f", R"({"list": [1]})"}}}},
      {kSeparated,
       "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"s\": \"12\", \"n\": 12}\n```"
       "<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜>"
       "<｜tool▁calls▁end｜>",
       {"", "", {kF, kG}}},
      {kSeparated,
       "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
       {"", "", {kG}}},
      {kHarmony,
       "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
       {"hm", "Yes."}},
      {kHarmony,
       "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.f "
       "<|constrain|>json<|message|>{\"s\":\"12\",\"n\":12}",
       {"", "Wait.", {kF}}},
      {kHarmony, " to=functions.g<|channel|>commentary json<|message|>{}<|call|>", {"", "", {kG}}},
      {kHarmony,
       "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>analysis<|message|>b<|end|><|start|>assi",
       {"a\nb", ""}},
      {kHarmony, " goes on", {"", " goes on"}, "<|message|>It"},
      {kListed,
       R"(<|tool_call|>[{"name": "f", "arguments": {"s": "12", "n": 12}}, {"name": "g"}])",
       {"", "", {kF, kG}}},
      {kListed, R"(So <tool_call> [{"name": "g", "arguments": {}}])", {"", "So", {kG}}},
      {kListed, "<think>hm</think><response>End </response> so.\n</response>\n", {"hm", "End </response> so."}},
      {kListed, "<response>No reasoning</response>", {"", "<response>No reasoning</response>"}},
      {kPhrases, "Here is my thought process:\nhm\n\nHere is my response:\nYes.", {"hm", "Yes."}},
      {kPhrases, "Here's my thought process: hm Here's my response: Yes.", {"hm", "Yes."}},
      {kPhrases, "Here is my answer.", {"", "Here is my answer."}},
      {kEnclosed,
       R"(hm</think><TOOLCALL>[{"name": "f", "arguments": {"s": "12", "n": 12}}, {"name": "g"}]</TOOLCALL>)",
       {"hm", "", {kF, kG}},
       "<think>\n"},
      {kEnclosed, R"(So [{"name": "g", "arguments": {}}]</TOOLCALL>)", {"", "So", {kG}}},
      {kSection,
       R"(hm</think>So<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>)"
       R"({"s": "12", "n": 12}<|tool_call_end|> <|tool_call_begin|> g:11 <|tool_call_argument_begin|> <|tool_call_end|>)"
       "<|tool_calls_section_end|>",
       {"hm", "So", {kF, kG}},
       "<think>"},
      {kSection,
       "hm <|tool_call_begin|>functions.a.b-2:3<|tool_call_argument_begin|>{}<|tool_call_end|>",
       {"hm", "", {{"a.b-2", "{}"}}},
       "<think>"},
      {kSeed,
       "<seed:think>hm</seed:think>\n<seed:tool_call>\n<function=f>\n<parameter=s>12</parameter>\n"
       "<parameter=n>12</parameter>\n</function>\n</seed:tool_call>\n<seed:tool_call><function=g></seed:tool_call>",
       {"hm", "", {kF, kG}}},
      {kSeed,
       "<seed:tool_call><function=f><parameter=s>\nx\n</parameter></function></seed:tool_call>",
       {"", "", {{"f", R"({"s": "\nx\n"})"}}}},
      {kInvoke,
       "hm\n</think>\n\n<minimax:tool_call>\n<invoke name=\"f\">\n<parameter name=\"s\">12</parameter>\n"
       "<parameter name='n'>12</parameter>\n</invoke>\n<invoke name=g>\n</invoke>\n</minimax:tool_call>",
       {"hm", "", {kF, kG}},
       "<think>\n"},
      {kInvoke,
       "<minimax:tool_call><invoke name=\"f\"><parameter name=\"s\"> </parameter></function>\n</parameter></invoke>",
       {"", "", {{"f", R"({"s": " </parameter></function>\n"})"}}}},
      {kInvoke,
       "<invoke name=\"f\">\n<parameter name=\"s\">12\n<parameter name=\"n\">12</parameter>\n</invoke>",
       {"", "", {kF}}},
      {kPythonLines, "So<function_calls>f(s=\"12\", n=12)\ng()</function_calls>", {"", "So", {kF, kG}}},
      {kPythonLines, "f(list=[true, None])</function_calls>", {"", "", {{"f", R"({"list": [true, null]})"}}}},
      {kPythonLines, "Write g() there.", {"", "Write g() there."}},
      {kNamedTurns, "f\n{\"s\": \"12\", \"n\": 12}<|assistant|>g\n{}", {"", "", {kF, kG}}},
      {kNamedTurns, "\nWait.<|assistant|>g\n{}", {"", "\nWait.", {kG}}},
      {kNamedTurns, "Wait.\ng\n{}", {"", "Wait.", {kG}}},
      {kNamedTurns, "g\nis a tool, and so is f\n{}", {"", "g\nis a tool, and so is f\n{}"}},
      {kAddressed, " to=self<|message|>hm<|eom|><|start|>assistant to=user<|message|>Yes.<|eot|>", {"hm", "Yes."}},
      {kAddressed,
       " to=user<|message|>Wait.<|eom|><|start|>assistant to=f<|message|><atem:function_calls>\n"
       "<atem:invoke name=\"f\">\n<atem:parameter name=\"s\">12</atem:parameter>\n"
       "<atem:parameter name=\"n\">12</atem:parameter>\n</atem:invoke>\n</atem:function_calls><|eom|>"
       "<|start|>assistant to=g<|message|><atem:function_calls><atem:invoke name=\"g\"></atem:invoke>",
       {"", "Wait.", {kF, kG}}},
      {kAddressed,
       R"( to=self<|message|><atem:invoke name="f"></atem:invoke>?to=g<|message|><atem:invoke name="g"></atem:invoke>)",
       {R"(<atem:invoke name="f"></atem:invoke>?)", "", {kG}}},
      {kAddressed,
       " to=f<|message|><atem:invoke na<|eom|><|start|>assistant<|message|>So",
       {"", "<atem:invoke na\nSo"}},
      {kAddressed, "No header", {"", "No header"}},
      {kAddressed, " goes on", {"", " goes on"}, "<|message|>It"},
  };
}

TEST(ReplyParser, ReadsEachSyntaxHoweverItIsCut) { expect_replies(cases()); }

TEST(ReplyParser, DamagedRepliesDoNotDependOnTheCutsEither) {
  std::mt19937 random(2);
  const std::vector<Case> all = cases();
  for (const Case& one : all) {
    for (int round = 0; round < 200; ++round) {
      const std::string& other = round % 4 == 0 ? all[random() % all.size()].text : one.text;
      const std::string text = to_valid_utf8(one.text.substr(0, random() % (one.text.size() + 1)) +
                                             other.substr(random() % other.size(), random() % 150));
      ReplyRules rules = rules_for(one);
      if (round % 5 == 0) rules.tools = nullptr;
      const Reply whole = parse(rules, text, nullptr, round % 2 == 0);
      ASSERT_EQ(parse(rules, text, &random, round % 2 == 0), whole) << text;
      const std::vector<ToolCall> calls = whole.calls();
      for (const ToolCall& call : calls) {
        const bool broke_off = whole.end && &call == &calls.back();
        ASSERT_EQ(Json::parse(call.arguments, nullptr, false).is_object(), !broke_off) << text;
      }
    }
  }
}

TEST(ReplyParser, KeepsTheOrderOfWhatComesInOnePiece) {
  const Reply reply = parse(rules_for({kBraced}), "a<|channel>thought\nb<channel|><|tool_call>call:g{}<tool_call|>c");
  const std::vector<ReplyEvent> expected = {
      {Kind::content, "a"}, {Kind::reasoning, "b"}, {Kind::call, "g"}, {Kind::arguments, "{}"}, {Kind::content, "c"}};
  EXPECT_EQ(reply.events, expected);
}

TEST(ReplyParser, ACallThatIsCutShortStaysText) {
  const std::string text = "<tool_call>f<arg_key>s</arg_key><arg_value>a</arg_value>";
  EXPECT_EQ(parse(rules_for({kKeyValue}), text, nullptr, true), (Message{"", text}));
}

TEST(ReplyParser, GivesTextAndCallsAsSoonAsTheyAreCertain) {
  const auto parser = make_reply_parser(rules_for({kTagged}));
  EXPECT_EQ(parser->push("<think>hm </th"), (Message{"hm"}));
  EXPECT_EQ(parser->push("ink>So <tool"), (Message{"", "So"}));
  EXPECT_EQ(parser->push(R"(_call>{"name": "g"}</tool_call>)"), (Message{"", "", {kG}}));
}

TEST(ReplyParser, LooksForNoMarkupInShapedOutput) {
  ReplyRules rules = rules_for({kBraced});
  const std::string arguments = R"({"s": "<|channel>thought <|tool_call>call:g{}<tool_call|>"})";
  rules.form = ReplyForm::verbatim;
  EXPECT_EQ(parse(rules, "<|channel>thought\nhm<channel|>" + arguments), (Message{"hm", arguments}));
  rules.form = ReplyForm::arguments;
  rules.function = "f";
  EXPECT_EQ(parse(rules, arguments), (Message{"", "", {{"f", arguments}}}));
  rules.form = ReplyForm::call_list;
  EXPECT_EQ(parse(rules, R"([{"name": "g", "arguments": {}}, {"name": "g", "arguments": {}}])"),
            (Message{"", "", {kG, kG}}));
}

TEST(ReplyParser, CallsMayTakeThePlaceOfShapedOutput) {
  ReplyRules rules = rules_for({kKeyValue});
  rules.form = ReplyForm::verbatim;
  const std::string call = "<tool_call>g</tool_call>";
  expect_reply(rules, "<think>hm</think>\n" + call + call, {"hm", "", {kG, kG}});
  expect_reply(rules, "\"" + call + "\"", {"", "\"" + call + "\""});
  rules.markup.calls = &kBareCalls;
  expect_reply(rules, "[g()]", {"", "", {kG}});
}

TEST(ReplyParser, AListOfCallsThatIsCutShortKeepsTheWholeOnes) {
  ReplyRules rules = rules_for({kBraced});
  rules.form = ReplyForm::call_list;
  const std::string arguments = R"({"s": "}\"}"})";
  const std::string first = R"([{"name": "f", "arguments": )" + arguments + "}";
  EXPECT_EQ(make_reply_parser(rules)->push(first), (Message{"", "", {{"f", arguments}}}));
  EXPECT_EQ(parse(rules, first + R"(, {"name": "g)", nullptr, true),
            (Message{"", R"({"name": "g)", {{"f", arguments}}}));
}

TEST(ReplyParser, SurvivesFloodsOfMarkersAndBrackets) {
  for (const std::string_view unit : {"<tool_call>", "<tool_call>{\"a\": \"</tool_call>", "["}) {
    std::string text = "<tool_call>";
    for (int i = 0; i < 5000; ++i) text += unit;
    EXPECT_EQ(parse(rules_for({kTagged}), text), (Message{"", text}));
  }
}

TEST(ReplyParser, ANamedParserFindsReasoningWithoutItsOpener) {
  for (const char* name : {"deepseek_r1", "qwen3"}) {
    ReplyRules rules{.markup = choose_markup(kTagged, nullptr, "", name), .tools = kTools};
    expect_reply(rules, "hm\n</think>\n\nYes.", {"hm", "Yes."});
    expect_reply(rules, "<think>hm</think>Yes.", {"hm", "Yes."});
    expect_reply(rules, "Yes.", {"", "Yes."});
    expect_reply(rules, R"(So <tool_call>{"name": "f", "arguments": {"s": "</think>"}}</tool_call>)",
                 {"", "So", {{"f", R"({"s": "</think>"})"}}});
    EXPECT_EQ(parse(rules, "hm, if", nullptr, true), (Message{"hm, if"}));
    rules.start = ReplyStart::content;
    EXPECT_EQ(make_reply_parser(rules)->push("It ends in </think>."), (Message{"", "It ends in </think>."}));
    rules = {.markup = rules.markup, .form = ReplyForm::verbatim};
    EXPECT_EQ(make_reply_parser(rules)->push("[1"), (Message{"", "[1"}));
  }
}

TEST(ReplyParser, AContinuedMessageGoesOnWhereItStopped) {
  const auto continued = [](std::string_view sign, const std::string& before, const std::string& begun) {
    const Markup markup = choose_markup(sign, nullptr, "", "");
    return ReplyRules{.markup = markup, .start = reply_start(markup, before + begun, begun), .continues = true};
  };
  const Message reasoning{" on", "Yes."};
  const Message content{"", " on</think>Yes."};
  expect_reply(continued(kTagged, "<turn>", "<think>\nI go"), " on</think>Yes.", reasoning);
  expect_reply(continued(kTagged, "<turn><think>\n\n</think>\n\n", "<think>I go"), " on</think>Yes.", reasoning);
  expect_reply(continued(kTagged, "<turn><think>\n", "I go"), " on</think>Yes.", reasoning);
  expect_reply(continued(kPrefixed, "[/INST]", "[THINK]I go"), " on[/THINK]Yes.", reasoning);
  expect_reply(continued(kBraced, "<turn>", "So <|channel>thought\nI go"), " on<channel|>Yes.", reasoning);
  expect_reply(continued(kTagged, "<turn>", "<think>hm</think>I go"), " on</think>Yes.", content);
  expect_reply(continued(kTagged, "What is <think>?<turn>", "I go"), " on</think>Yes.", content);
  expect_reply(continued(kTagged, "<turn>", "The tag <think>"), " on</think>Yes.", content);
}

TEST(ReplyParser, ReasoningMayStayInTheContent) {
  const Markup markup = choose_markup(kTagged, nullptr, "", "minimax_m2_append_think");
  ReplyRules rules{.markup = markup, .start = ReplyStart::reasoning, .tools = kTools};
  expect_reply(rules, "hm\n</think>\n\nYes.", {"", "<think>\nhm\n</think>\n\nYes."});
  expect_reply(rules, R"(hm <tool_call>{"name": "g"}</tool_call>)", {"", "<think>\nhm\n</think>\n\n", {kG}});
  expect_reply(rules, "hm, if", {"", "<think>\nhm, if"});
  rules.continues = true;
  expect_reply(rules, " on</think>Yes.", {"", " on\n</think>\n\nYes."});
  rules = {.markup = markup, .start = ReplyStart::reasoning, .form = ReplyForm::verbatim};
  expect_reply(rules, "hm</think>[1]", {"hm", "[1]"});
}

TEST(ReplyParser, AddressedMessagesMayBeShaped) {
  ReplyRules rules = rules_for({kAddressed});
  const std::string thought = " to=self<|message|>to=user<|message|><|eom|><|start|>assistant";
  rules.form = ReplyForm::verbatim;
  expect_reply(rules, thought + " to=user<|message|>\"<|eom|>\"", {"to=user<|message|>", "\"<|eom|>\""});
  expect_reply(rules, R"( to=g<|message|><atem:invoke name="g"></atem:invoke>)", {"", "", {kG}});
  rules.form = ReplyForm::call_list;
  expect_reply(rules, R"( to=user<|message|>[{"name": "g", "arguments": {}}])", {"", "", {kG}});
}

TEST(Markup, HasTheNamesOfVllm) {
  for (const auto& [name, syntax] : {std::pair{"kimi_k2", &kSectionCalls},
                                     {"minimax_m2", &kInvokeCalls},
                                     {"seed_oss", &kSeedCalls},
                                     {"olmo3", &kPythonLineCalls},
                                     {"muse_glimmer", &kAtemCalls}}) {
    const Markup markup = choose_markup("", nullptr, name, name);
    EXPECT_EQ(markup.calls, syntax) << name;
    EXPECT_TRUE(markup.has_reasoning()) << name;
  }
  EXPECT_EQ(choose_markup("", nullptr, "granite", "").calls, &kListedCalls);
  EXPECT_EQ(choose_markup("", nullptr, "granite4", "").calls, &kHermesCalls);
  EXPECT_EQ(choose_markup("", nullptr, "", "granite").reasoning, &kThoughtPhrases);
  EXPECT_EQ(choose_markup("", nullptr, "", "nemotron_v3").reasoning, &kThinkTags);
}

TEST(Markup, FlagsOverrideTheModel) {
  EXPECT_EQ(choose_markup(kTagged, nullptr, "qwen3_coder", "").calls, &kParameterCalls);
  EXPECT_EQ(choose_markup(kTagged, nullptr, "deepseek_v3", "").calls, &kSeparatedCalls);
  EXPECT_EQ(choose_markup(kTagged, nullptr, "phi4_mini_json", "").calls, &kFunctoolsCalls);
  EXPECT_FALSE(choose_markup(kTagged, nullptr, "", "none").has_reasoning());
  EXPECT_TRUE(choose_markup("", nullptr, "openai", "").harmony);
}

}  // namespace
}  // namespace nibble::testing
