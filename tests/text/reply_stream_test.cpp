// Calls that are sent while they are written.
#include "base/strings.h"
#include "text/reply/calls/call_stream.h"
#include "text/reply_cases.h"
#include "text/templates/python_text.h"

namespace nibble::testing {
namespace {

// How one markup writes f(n=1, s=VALUE).
struct Form {
  std::string_view sign;
  std::string before;
  std::string after;
  bool quoted = true;  // as in JSON, or else raw
  ReplyForm shape = ReplyForm::free;

  ReplyRules rules() const {
    ReplyRules rules = rules_for({sign});
    rules.form = shape;
    rules.function = "f";
    return rules;
  }
  std::string spell(const std::string& value) const { return before + (quoted ? python_dumps(value) : value) + after; }
};

std::vector<Form> forms() {
  const std::string json = R"({"n": 1, "s": )";
  const std::string call = R"({"name": "f", "arguments": )" + json;
  return {
      {kTagged, "<tool_call>\n" + call, "}}\n</tool_call>"},
      {kKeyValue, "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value><arg_key>s</arg_key><arg_value>",
       "</arg_value></tool_call>", false},
      {kParameters, "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\n",
       "\n</parameter>\n</function>\n</tool_call>", false},
      {kBraced, R"(<|tool_call>call:f{n:1,s:<|"|>)", R"(<|"|>}<tool_call|>)", false},
      {kBare, R"({"type": "function", "name": "f", "parameters": )" + json, "}}"},
      {kBare, "[f(n=1, s=", ")]"},
      {kBare, "<|python_start|>[f(n=1, s=", ")]<|python_end|>"},
      {kPrefixed, "[TOOL_CALLS]f[ARGS]" + json, "}"},
      {kPrefixed, "[TOOL_CALLS][" + call, R"(}, "id": "abcdefghi"}])"},
      {kSeparated, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>" + json,
       "}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
      {kSeparated, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n" + json,
       "}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
      {kFunctools, "functools[" + call, "}}]"},
      {kListed, "<|tool_call|>[" + call, "}}]"},
      {kEnclosed, "<TOOLCALL>[" + call, "}}]</TOOLCALL>"},
      {kSection, "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>" + json,
       "}<|tool_call_end|><|tool_calls_section_end|>"},
      {kSeed, "<seed:tool_call><function=f><parameter=n>1</parameter><parameter=s>",
       "</parameter></function></seed:tool_call>", false},
      {kInvoke, R"(<minimax:tool_call><invoke name="f"><parameter name="n">1</parameter><parameter name="s">)",
       "</parameter></invoke></minimax:tool_call>", false},
      {kPythonLines, "<function_calls>f(n=1, s=", ")</function_calls>"},
      {kNamedTurns, "f\n" + json, "}"},
      {kHarmony, "<|channel|>commentary to=functions.f <|constrain|>json<|message|>" + json, "}<|call|>"},
      {kAddressed,
       R"( to=f<|message|><atem:function_calls><atem:invoke name="f"><atem:parameter name="n">1</atem:parameter>)"
       R"(<atem:parameter name="s">)",
       "</atem:parameter></atem:invoke></atem:function_calls><|eot|>", false},
      {kTagged, json, "}", true, ReplyForm::arguments},
      {kTagged, "[" + call, "}}]", true, ReplyForm::call_list},
  };
}

// Like source code, with all that needs an escape or begins a marker.
std::string draw_file(std::mt19937& random, size_t size) {
  constexpr std::array kWords = {"if ", "a < b", "\n", "\n\n", "\t", "\"",    "'",    "\\", "\\n", "{", "}",
                                 "]",   ")",     ", ", "é",    "🙂", "<div>", "</p>", "<|", "```", "12"};
  std::string file = "x";
  while (file.size() < size) file += kWords.at(random() % kWords.size());
  return file;
}

ToolCall call_with(const std::string& value) { return {"f", python_dumps({{"n", 1}, {"s", value}})}; }

const std::string kLong(CallStream::kCommitBytes, 'x');
const ReplyEnd kBrokenOff{FinishReason::length};

TEST(ReplyStream, AFileFlowsWhileItIsWrittenInEveryMarkup) {
  std::mt19937 random(3);
  for (const Form& form : forms()) {
    SCOPED_TRACE(form.before);
    const std::string file = draw_file(random, 2000);
    const std::string text = form.spell(file);
    const auto parser = make_reply_parser(form.rules());
    Reply reply;
    std::string bytes;
    size_t unanswered = 0;
    for (size_t at = 0; at < text.size(); at += 4) {
      const Reply part = parser->push(take_whole_characters(bytes.append(text, at, 4)));
      unanswered = part.events.empty() && at > form.before.size() ? unanswered + 4 : 0;
      ASSERT_LT(unanswered, 80) << at;
      reply += part;
    }
    EXPECT_EQ(reply += parser->finish(false), (Message{"", "", {call_with(file)}}));
    EXPECT_FALSE(reply.end);
  }
}

TEST(ReplyStream, ACallThatIsCutIsTextOrTheStartOfItself) {
  std::mt19937 random(4);
  for (const Form& form : forms()) {
    const std::string file = draw_file(random, 60) + kLong;
    const std::string text = form.spell(file);
    const std::string arguments = call_with(file).arguments;
    for (size_t size = 1; size < text.size() - form.after.size(); ++size) {
      std::string bytes = text.substr(0, size);
      const std::string cut = take_whole_characters(bytes);
      const Reply reply = parse(form.rules(), cut, &random, true);
      ASSERT_EQ(reply, parse(form.rules(), cut, nullptr, true)) << cut;
      if (reply.calls().empty()) {
        ASSERT_LT(size, form.before.size() + 2 * CallStream::kCommitBytes) << cut;
        continue;
      }
      ASSERT_EQ(reply.end, kBrokenOff) << cut;
      ASSERT_EQ(reply.events.size(), 2) << cut;
      ASSERT_TRUE(arguments.starts_with(reply.calls()[0].arguments)) << cut;
    }
  }
}

TEST(ReplyStream, DamagedCallsAddUpAlikeAndOnlyALastOneIsUnfinished) {
  std::mt19937 random(5);
  const std::vector<Form> all = forms();
  for (const Form& form : all) {
    for (int round = 0; round < 150; ++round) {
      const Form& next = round % 4 == 0 ? all[random() % all.size()] : form;
      std::string text = form.spell(draw_file(random, 60)) + next.spell(draw_file(random, random() % 60));
      const size_t at = random() % text.size();
      const size_t removed = random() % 12;
      text = to_valid_utf8(text.replace(at, removed, text.substr(random() % text.size(), round % 3 * 8)));
      const Reply whole = parse(form.rules(), text, nullptr, round % 2 == 0);
      ASSERT_EQ(parse(form.rules(), text, &random, round % 2 == 0), whole) << text;
      if (form.shape != ReplyForm::free) continue;  // where a grammar rules damage out
      const std::vector<ToolCall> calls = whole.calls();
      for (const ToolCall& call : calls) {
        ASSERT_EQ(Json::accept(call.arguments), !whole.end || &call != &calls.back()) << text;
      }
    }
  }
}

TEST(ReplyStream, SlipsAreMendedAfterACallHasBegunToFlow) {
  const std::string json = R"({"name": "f", "arguments": {"s": ")" + kLong + "\"";
  const ToolCall call{"f", R"({"s": ")" + kLong + R"(", "n": 1})"};
  expect_replies(
      {{kTagged, "<tool_call>" + json + R"(, "n": 1</tool_call>)", {"", "", {call}}},
       {kTagged, "<tool_call>" + json + R"(}, "n": 1}</tool_call>)", {"", "", {call}}},
       {kTagged, "<tool_call>" + json + ", 'n': 1}}\nSo.", {"", "So.", {call}}},
       {kTagged, "<tool_call>" + json + R"(, "n": 1}} {"name": "g"}</tool_call>)", {"", "", {call, kG}}},
       {kBare, json + R"(, "n": 1}}, and so on)", {"", ", and so on", {call}}},
       {kParameters, "<tool_call><function=f><parameter=s>" + kLong + "<parameter=n>1</function>", {"", "", {call}}}});
}

TEST(ReplyStream, ACallThatGoesWrongEndsTheReplyAndNeverLooksWhole) {
  const std::string sent = R"({"s": ")" + kLong + "\"";
  const Reply broken{{{Kind::call, "f"}, {Kind::arguments, sent}}, kBrokenOff};
  for (const std::string rest : {R"(a"}}</tool_call>So.)", R"(}} and more"}}</tool_call>)", ""}) {
    EXPECT_EQ(parse(rules_for({kTagged}), R"(<tool_call>{"name": "f", "arguments": )" + sent + rest), broken) << rest;
  }
}

TEST(ReplyStream, ACallThatOnlyItsEndCanProveIsHeld) {
  const std::string rest = R"(", "arguments": {"s": ")" + kLong + kLong;
  for (const std::string start : {R"(<tool_call>{"name": "h)", R"({"name": "f)", R"(<think><tool_call>{"name": "f)"}) {
    const auto parser = make_reply_parser(rules_for({kTagged}));
    EXPECT_EQ(parser->push(start + rest), Reply()) << start;
    EXPECT_TRUE(parser->finish(true).calls().empty()) << start;
  }
}

TEST(ReplyStream, AValueBetweenTagsFlowsOnceItCanOnlyBeAString) {
  const auto sent = [](const std::string& key, const std::string& value) {
    const std::string text = "<tool_call><function=f><parameter=" + key + ">" + value;
    return contains(make_reply_parser(rules_for({kParameters}))->push(text).joined(Kind::arguments), kLong);
  };
  EXPECT_TRUE(sent("maybe", "[" + kLong));
  EXPECT_TRUE(sent("unknown", kLong));
  EXPECT_FALSE(sent("list", "[\"" + kLong));
}

// Were any of these read again for each piece, the test would take minutes.
TEST(ReplyStream, LongCallsTakeLinearTime) {
  const auto repeat = [](std::string_view unit) {
    std::string text;
    while (text.size() < 200'000) text += unit;
    return text;
  };
  const std::string tags = "<tool_call><function=f><parameter=s>";
  for (const std::string& text :
       {R"(<tool_call>{"name": "f", "arguments": {"list": [)" + repeat("1, ") + "1]}}",
        R"(<tool_call>{"arguments": {"s": ")" + repeat("a\\n") + R"("}, "name": "f"})",
        R"(<tool_call>{"name": "f", "arguments": {)" + repeat(" ") + "}}", "<tool_call>" + repeat(R"({"name": "g"})"),
        tags + repeat("<b>\n") + "</parameter>", tags + "</function>" + repeat("<b>\n") + "</parameter>",
        "<think>" + tags + repeat("<b>\n") + "</parameter>"}) {
    const auto parser = make_reply_parser(rules_for({kParameters}));
    Reply reply;
    for (size_t at = 0; at < text.size(); at += 2) reply += parser->push(text.substr(at, 2));
    reply += parser->finish(false);
    EXPECT_TRUE(!reply.calls().empty() && !reply.end) << text.substr(0, 60);
  }
}

}  // namespace
}  // namespace nibble::testing
