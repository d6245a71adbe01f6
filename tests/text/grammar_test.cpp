#include "text/grammar/grammar.h"

#include <future>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "support/errors.h"
#include "support/files.h"
#include "text/chat_model.h"
#include "text/grammar/call_grammar.h"
#include "text/grammar/compiler.h"
#include "text/grammar/token_filters.h"

namespace nibble::testing {
namespace {

constexpr int32_t kEnd = 2;
constexpr int kVocabulary = 320;

const Tokenizer& tokenizer() {
  static const ChatModel kModel(tiny_model());
  return kModel.tokenizer();
}

bool allows(TokenFilter& filter, int32_t token) {
  const std::span<const uint32_t> mask = filter.allowed();
  return mask.empty() || (token / 32 < std::ssize(mask) && (mask[token / 32] >> (token % 32) & 1) != 0);
}

bool feed(TokenFilter& filter, std::string_view text) {
  for (const int32_t token : tokenizer().encode(text, false)) {
    if (!allows(filter, token)) return false;
    filter.accept(token);
  }
  return true;
}

Markup markup_of(std::string_view sign) { return choose_markup(sign, nullptr, "", ""); }

FilterPointer compile(const Grammar& grammar, std::string_view sign = "", ReplyStart start = ReplyStart::content) {
  const GrammarLimits limits{.memory = int64_t{2} << 30};
  return GrammarCompiler(tokenizer(), markup_of(sign), {kEnd}, limits).compile(grammar, start, 2).back();
}

bool accepts(const Grammar& grammar, const std::string& text, std::string_view sign = "",
             ReplyStart start = ReplyStart::content) {
  return feed(*compile(grammar, sign, start), text + "</s>");
}

TEST(Grammar, FollowsAJsonSchema) {
  const Grammar grammar = json_grammar(
      Json::parse(R"({"type": "object", "properties": {"n": {"$ref": "#/$defs/N"}, "s": {"type": "string"}},
      "required": ["n"], "additionalProperties": false, "$defs": {"N": {"type": "integer", "maximum": 20}}})"));
  EXPECT_TRUE(accepts(grammar, R"({"n":12})"));
  EXPECT_TRUE(accepts(grammar, "{\n  \"n\": -3,\n  \"s\": \"é🙂\"\n}"));
  EXPECT_FALSE(accepts(grammar, R"({"n": 21})"));
  EXPECT_FALSE(accepts(grammar, R"({"n": 1)"));
  EXPECT_FALSE(accepts(grammar, R"({"n": 1, "s": "<turn>"})"));
  EXPECT_FALSE(feed(*compile(grammar), "{" + std::string(200, ' ')));
}

TEST(Grammar, KeepsTheMeaningOfKeywordsThatLlguidanceLacks) {
  struct Case {
    const char* schema;
    const char* good;
    const char* bad;
  };
  for (const auto& [schema, good, bad] : std::initializer_list<Case>{
           {R"({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}})", R"({"a": null})",
            R"({"a": 1})"},
           {R"({"propertyNames": {"$ref": "#/$defs/K"}, "$defs": {"K": {"enum": ["a.", "b"], "title": "K"}}})",
            R"({"a.": 1, "b": 2})", R"({"ab": 1})"},
           {R"({"propertyNames": {"pattern": "^x"}, "additionalProperties": {"type": "integer"}})", R"({"xy": 1})",
            R"({"xy": ""})"},
           {R"({"propertyNames": {"minLength": 1}, "properties": {"": {}}})", R"({"a": 1})", R"({"": 1})"},
           {R"({"type": "array", "uniqueItems": false, "deprecated": true, "minContains": 1})", "[1, 1]", "1"},
           {R"({"uniqueItems": true, "maxItems": 1})", "[1]", "[1, 1]"},
           {R"({"anyOf": [{"not": {}}, {"type": "null"}]})", "null", "1"},
           {R"({"type": "null", "if": {"const": 1}, "dependentRequired": {"a": []}})", "null", "1"},
           {R"({"properties": {"not": {}}, "unevaluatedProperties": false})", R"({"not": 1})", R"({"b": 1})"},
           {R"({"format": "email", "pattern": "^(?!\\.)(?!.*\\.\\.)[a.]+@b\\.c$"})", R"("a.a@b.c")", R"("a..a@b.c")"},
       }) {
    const Grammar grammar = json_grammar(Json::parse(schema));
    EXPECT_TRUE(accepts(grammar, good)) << schema;
    EXPECT_FALSE(accepts(grammar, bad)) << schema;
  }
  for (const char* keyword : {"not", "contains", "propertyNames"}) {
    EXPECT_TRUE(fails_with([&] { compile(json_grammar({{keyword, {{"not", {{"const", "a"}}}}}})); }, {keyword}));
  }
}

TEST(Grammar, FollowsARegexOrAChoice) {
  EXPECT_TRUE(accepts(regex_grammar(R"(^\d+/[\d.]\$$)"), "12/.$"));
  EXPECT_FALSE(accepts(regex_grammar(R"(\d+)"), "١"));
  const Grammar choice = choice_grammar({"a", "ab", "\"é\"\n"});
  for (const char* text : {"a", "ab", "\"é\"\n"}) EXPECT_TRUE(accepts(choice, text)) << text;
  EXPECT_FALSE(accepts(choice, "b"));
}

TEST(Grammar, ReadsLarkAndGbnf) {
  for (const char* text :
       {"start: \"(\" start* \")\" | /[a-c\\/]{2}/",
        "# nested\nroot ::= \"(\" root* \")\"\n  | two-letters  # leaf\ntwo-letters ::= [a-c/]{2}"}) {
    EXPECT_TRUE(accepts(written_grammar(text), "(ab(c/)())")) << text;
    EXPECT_FALSE(accepts(written_grammar(text), "(ab")) << text;
  }
  EXPECT_TRUE(accepts(written_grammar(R"(root ::= ("a" "bc" | "ab" "d") "\".\n" . "")"), "abc\".\n!"));
}

TEST(Grammar, HoldsTaggedSpansToTheirSchemas) {
  const Grammar grammar = structural_tag_grammar(Json::parse(R"({"triggers": ["<fn="], "structures": [
      {"begin": "<fn=a>", "schema": {"type": "integer"}, "end": "</fn>"}, {"begin": "<fn=b>", "schema": {"type": "boolean"}, "end": "</fn>"}]})"));
  EXPECT_TRUE(accepts(grammar, "free <fn=a>1</fn> text <fn=b>true</fn>"));
  EXPECT_FALSE(accepts(grammar, "free <fn=a>true</fn>"));
}

TEST(Grammar, RequiresCallsOfTheGivenTools) {
  const Json tools = Json::parse(R"([{"function": {"name": "g"}}, {"function": {"name": "f", "parameters":
      {"properties": {"n": {"$ref": "#/$defs/N"}}, "required": ["n"], "$defs": {"N": {"type": "integer"}}}}}])");
  const std::string two = R"([{"name": "f", "arguments": {"n": 1}}, {"name": "g", "arguments": {}}])";
  EXPECT_TRUE(accepts(call_list_grammar(tools, true), two));
  EXPECT_FALSE(accepts(call_list_grammar(tools, false), two));
  EXPECT_FALSE(accepts(call_list_grammar(tools, true), R"([{"name": "f", "arguments": {}}])"));
  EXPECT_FALSE(accepts(call_list_grammar(tools, true), "[]"));
  EXPECT_FALSE(accepts(arguments_grammar(tools[1]), "1"));
}

const Json& strict_and_loose_tools() {
  static const Json kTools = Json::parse(R"([{"function": {"name": "fg", "parameters": {"uniqueItems": true}}},
      {"function": {"name": "f", "strict": true, "parameters": {"additionalProperties": false, "required": ["s", "n"],
      "properties": {"s": {"type": "string", "maxLength": 3}, "n": {"$ref": "#/$defs/N"}},
      "$defs": {"N": {"type": "integer", "maximum": 20}}}}}])");
  return kTools;
}

TEST(Grammar, HoldsStrictCallsToTheirSchemasInEveryMarkup) {
  struct Case {
    const char* sign;
    const char* call;  // of NAME, with "abc" and 12
  };
  for (const auto& [sign, pattern] : std::initializer_list<Case>{
           {"<tool_call>",
            "<tool_call>\n{\"name\": \"NAME\", \"arguments\": {\"s\": \"abc\", \"n\": 12}}\n</tool_call>"},
           {"<arg_key>",
            "<tool_call>NAME\n<arg_key>s</arg_key>\n<arg_value>abc</arg_value><arg_key>n</arg_key><arg_value>12"
            "</arg_value>\n</tool_call>"},
           {"<parameter=",
            "<tool_call>\n<function=NAME>\n<parameter=s>\nabc\n</parameter>\n<parameter=n>\n12\n</parameter>\n"
            "</function>\n</tool_call>"},
           {"<|tool_call>", R"(<|tool_call>call:NAME{s:<|"|>abc<|"|>,n:12}<tool_call|>)"},
           {"ipython", R"({"name": "NAME", "parameters": {"s": "abc", "n": 12}})"},
           {"ipython", R"(<|python_tag|>{"type": "function", "name": "NAME", "parameters": {"s": "abc", "n": 12}})"},
           {"ipython", R"([NAME(s="abc", n=12), fg()])"},
           {"ipython", R"(<|python_start|>[fg(), NAME(s="abc", n=12)]<|python_end|>)"},
           {"[TOOL_CALLS]", R"([TOOL_CALLS]fg[ARGS]{}[TOOL_CALLS]NAME[ARGS]{"s": "abc", "n": 12})"},
           {"[TOOL_CALLS]", R"([TOOL_CALLS] [{"name": "NAME", "arguments": {"s": "abc", "n": 12}}])"},
           {"<｜tool▁calls▁begin｜>",
            R"(<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{"s": "abc", "n": 12})"
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
           {"<｜tool▁calls▁begin｜>",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n"
            "{\"s\": \"abc\", \"n\": 12}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
           {"functools[", R"(functools[{"name": "NAME", "arguments": {"s": "abc", "n": 12}}])"},
           {"<|channel|>",
            R"(<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"s": "abc", "n": 12})"},
           {"<|tool_call|> followed by", R"(<|tool_call|>[{"name": "NAME", "arguments": {"s": "abc", "n": 12}}])"},
           {"<TOOLCALL>", R"(<TOOLCALL>[{"name": "NAME", "arguments": {"s": "abc", "n": 12}}]</TOOLCALL>)"},
           {"<|tool_calls_section_begin|>",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.fg:9<|tool_call_argument_begin|>{}<|tool_call_"
            "end|>"
            R"(<|tool_call_begin|>functions.NAME:10<|tool_call_argument_begin|>{"s": "abc", "n": 12}<|tool_call_end|>)"
            "<|tool_calls_section_end|>"},
           {"<seed:tool_call>",
            "<seed:tool_call>\n<function=NAME>\n<parameter=s>abc</parameter>\n<parameter=n>12</parameter>\n"
            "</function>\n</seed:tool_call>"},
           {"<minimax:tool_call>",
            "<minimax:tool_call>\n<invoke name=\"fg\">\n</invoke>\n<invoke name=\"NAME\">\n"
            "<parameter name=\"s\">abc</parameter>\n<parameter name=\"n\">12</parameter>\n</invoke>\n"
            "</minimax:tool_call>"},
           {"<function_calls>", "<function_calls>fg()\nNAME(s=\"abc\", n=12)</function_calls>"},
           {"<|observation|>", "NAME\n{\"s\": \"abc\", \"n\": 12}"},
           {"<|observation|>", "fg\n{}<|assistant|>NAME\n{\"s\": \"abc\", \"n\": 12}"},
           {"<atem:invoke",
            " to=fg<|message|><atem:function_calls>\n<atem:invoke name=\"fg\">\n</atem:invoke>\n</atem:function_calls>"
            "<|eom|><|start|>assistant to=NAME<|message|><atem:function_calls>\n<atem:invoke name=\"NAME\">\n"
            "<atem:parameter name=\"s\">abc</atem:parameter>\n<atem:parameter name=\"n\">12</atem:parameter>\n"
            "</atem:invoke>\n</atem:function_calls>"},
       }) {
    const Markup markup = markup_of(sign);
    const std::string call = replace_all(pattern, "NAME", "f");
    const std::string answer_head(markup.messages() != nullptr ? markup.messages()->answer_header : "");
    for (const bool shaped : {false, true}) {
      SCOPED_TRACE(fmt::format("{}, shaped {}", call, shaped));
      const auto answer = shaped ? std::optional(json_grammar({{"type", {"object", "array"}}})) : std::nullopt;
      const Grammar grammar = answer_or_calls_grammar(answer, strict_and_loose_tools(), markup);
      const auto takes = [&, sign = sign](const std::string& text) {
        return accepts(grammar, text, sign, answer_head.empty() ? ReplyStart::content : ReplyStart::undecided);
      };
      EXPECT_TRUE(takes(call));
      EXPECT_TRUE(takes(replace_all(replace_all(pattern, "NAME", "fg"), "12", "21")));
      for (const char* json : {R"({"name": "Ada"})", R"({"nab": 1})", "[false]"}) {
        EXPECT_TRUE(takes(answer_head + json));
      }
      EXPECT_EQ(takes(answer_head + "It will rain."), !shaped);
      // A bare call in JSON is also such an answer.
      if (shaped && call.starts_with('{')) continue;
      EXPECT_FALSE(takes(replace_all(call, "12", "21")));
      EXPECT_FALSE(takes(replace_all(call, "abc", "abcd")));
    }
  }
}

TEST(Grammar, LetsTextAndReasoningStandAroundStrictCalls) {
  const char* sign = "<think><tool_call>";
  const Grammar grammar = answer_or_calls_grammar({}, strict_and_loose_tools(), markup_of(sign));
  const std::string call = R"(<tool_call>{"name": "fg", "arguments": {}}</tool_call>)";
  EXPECT_TRUE(
      accepts(grammar, "<think>a <tool_call>?</think>So " + call + "\n" + call + " then", sign, ReplyStart::undecided));
  EXPECT_FALSE(accepts(answer_or_calls_grammar({}, strict_and_loose_tools(), markup_of("ipython")),
                       R"({"parameters": {}, "name": "f"})"));
  EXPECT_FALSE(accepts(grammar, "So " + call + replace_all(call, "fg", "h"), sign, ReplyStart::undecided));
}

TEST(Grammar, LetsMessagesComeBeforeAddressedCalls) {
  const char* sign = "<atem:invoke";
  const Json tools =
      Json::parse(R"([{"function": {"name": "search", "strict": true}}, {"function": {"name": "use"}}])");
  const Grammar grammar = answer_or_calls_grammar({}, tools, markup_of(sign));
  const auto takes = [&](const std::string& to, const std::string& name) {
    return accepts(
        grammar,
        " to=self<|message|>hm<|eom|><|start|>assistant to=user<|message|>Wait.<|eom|><|start|>assistant to=" + to +
            "<|message|><atem:function_calls><atem:invoke name=\"" + name + "\"></atem:invoke></atem:function_calls>",
        sign, ReplyStart::undecided);
  };
  EXPECT_TRUE(takes("search", "search"));
  EXPECT_TRUE(takes("use", "use"));
  EXPECT_FALSE(takes("use", "search"));
  for (const char* start : {" to=search<|message|>", " to=use<|message|>"}) {
    EXPECT_TRUE(feed(*compile(grammar, sign, ReplyStart::undecided), start)) << start;
  }
}

TEST(Grammar, HoldsUnquotedValuesToTheirSchemas) {
  struct Case {
    const char* schema;
    const char* good;
    const char* bad;
  };
  for (const auto& [schema, good, bad] : std::initializer_list<Case>{
           {R"({"type": "string"})", "a \"<b>\"\n", "a</arg_value>"},
           {R"({"type": "string", "pattern": "b+$"})", "abb", "ba"},
           {R"({"type": "string", "format": "date"})", "2024-02-29", "2023-02-29"},
           {R"({"type": ["string", "null"], "maxLength": 2})", "null", "nul"},
           {R"({"anyOf": [{"$ref": "#/$defs/E"}, {"type": "null"}]})", "red", "\"red\""},
           {R"({"$ref": "#/$defs/E"})", "7", "8"},
           {R"({"type": "array", "items": {"$ref": "#/$defs/E"}})", R"(["red", 7])", "[red]"},
           {R"({"type": "array", "items": {"$ref": "#"}})", R"([{"v": []}])", R"([{"v": 1}])"},
       }) {
    const Json tools = Json::parse(fmt::format(
        R"([{{"function": {{"name": "f", "strict": true, "parameters": {{"properties": {{"u": {{}}, "v": {}, "w": {{}}}},
        "required": ["v"], "$defs": {{"E": {{"enum": ["red", 7]}}}}}}}}}}])",
        schema));
    const Grammar grammar = answer_or_calls_grammar({}, tools, markup_of("<arg_key>"));
    const auto takes = [&](std::string_view value) {
      return accepts(grammar,
                     fmt::format("<tool_call>f<arg_key>v</arg_key><arg_value>{}</arg_value></tool_call>", value));
    };
    EXPECT_TRUE(takes(good)) << schema;
    EXPECT_FALSE(takes(bad)) << schema;
    EXPECT_FALSE(accepts(grammar, "<tool_call>f</tool_call>"));
  }
}

TEST(Grammar, LeavesReasoningFree) {
  const Grammar yes = choice_grammar({"yes"});
  EXPECT_TRUE(accepts(yes, "<think>no\n</think>\n\nyes", "<think>", ReplyStart::undecided));
  EXPECT_TRUE(accepts(yes, "yes", "<think>", ReplyStart::undecided));
  EXPECT_TRUE(accepts(yes, "no</think>yes", "<think>", ReplyStart::reasoning));
  EXPECT_FALSE(accepts(yes, "yes", "<think>", ReplyStart::reasoning));
  EXPECT_FALSE(accepts(yes, "a</think>no</think>yes", "<think>", ReplyStart::reasoning));
  EXPECT_FALSE(accepts(yes, "<think></think>yes", "<think>", ReplyStart::content));
  EXPECT_TRUE(accepts(yes, "<|channel|>analysis<|message|>no<|end|><|start|>assistant<|channel|>final<|message|>yes",
                      "<|channel|>", ReplyStart::undecided));
  EXPECT_TRUE(accepts(yes, "<seed:think>no</seed:think>yes", "<seed:think>", ReplyStart::undecided));
  EXPECT_TRUE(accepts(yes, " to=self<|message|>no<|eom|><|start|>assistant to=user<|message|>yes", "<atem:invoke",
                      ReplyStart::undecided));
}

TEST(Grammar, ReportsWhatIsWrong) {
  EXPECT_TRUE(fails_with([] { compile(regex_grammar("(a")); }, {"not usable"}));
  EXPECT_TRUE(fails_with([] { compile(json_grammar({{"type", "fruit"}})); }, {"fruit"}));
  EXPECT_TRUE(fails_with([] { compile(written_grammar("root ::= other")); }, {"'other'"}));
  EXPECT_TRUE(fails_with([] { compile({std::string(kMaxGrammarBytes + 1, ' ')}); }, {"larger than"}));
}

TEST(Grammar, DeepGrammarsDoNotOverflowTheStack) {
  std::string chain = "start: r0\n";
  for (int i = 0; i < 30000; ++i) chain += fmt::format("r{}: \"a\" r{}\n", i, i + 1);
  const std::string nested = "start: " + std::string(100000, '(') + "\"a\"" + std::string(100000, ')');
  EXPECT_TRUE(feed(*compile({chain + "r30000: \"b\""}), "aaa"));
  EXPECT_TRUE(fails_with([&] { compile({nested}); }, {"nested"}));
}

TEST(Grammar, RefusesExpressionsWhoseOneStepIsTooCostly) {
  std::string flat;
  for (int i = 0; i < 600; ++i) flat += i % 2 == 0 ? "a?" : "(b|)";
  std::string doubling = "start: T0\nT12: \"a\"?\n";
  std::string gbnf = "root ::= t0\nt12 ::= \"a\" \"b\"?\n";
  for (int i = 0; i < 12; ++i) {
    doubling += fmt::format("T{0}: T{1} T{1}\n", i, i + 1);
    gbnf += fmt::format("t{0} ::= t{1} t{1}\n", i, i + 1);
  }
  for (const Grammar& grammar : {regex_grammar(flat), json_grammar({{"pattern", flat}}), Grammar{doubling}}) {
    EXPECT_TRUE(fails_with([&] { compile(grammar); }, {"too costly"}));
  }
  EXPECT_TRUE(feed(*compile(written_grammar(gbnf)), "aaba"));
  EXPECT_TRUE(accepts(choice_grammar({flat}), flat));
}

constexpr int64_t kMiB = 1 << 20;

Grammar long_enum(int salt) {
  Json names = Json::array();
  for (int i = 0; i < 3000; ++i) names.push_back(fmt::format("v{}", i * 7919 + salt));
  return json_grammar({{"enum", names}});
}

TEST(GrammarLimits, RequestsAndWaitingChoicesShareOneCompiledGrammar) {
  const GrammarCompiler compiler(tokenizer(), {}, {kEnd});
  auto first = compiler.compile(long_enum(0), ReplyStart::content, 1);
  const int64_t one = compiler.bytes();
  auto many = compiler.compile(long_enum(0), ReplyStart::content, 128);
  for (const FilterPointer& filter : many) EXPECT_TRUE(feed(*filter, "\""));
  EXPECT_EQ(compiler.bytes(), one);

  auto other = std::async(std::launch::async, [&] { return feed(*many[0], "v7919\"</s>"); });
  EXPECT_TRUE(feed(*many[1], "v0\"</s>"));
  EXPECT_TRUE(other.get());
  EXPECT_GT(compiler.bytes(), one);
  many.clear();
  EXPECT_EQ(compiler.bytes(), one);
}

TEST(GrammarLimits, TheCacheForgets) {
  const GrammarCompiler compiler(tokenizer(), {}, {kEnd}, {.memory = 32 * kMiB});
  for (int i = 0; i < 40; ++i) compiler.compile(long_enum(i), ReplyStart::content, 1);
  EXPECT_LE(compiler.bytes(), 8 * kMiB);
}

TEST(GrammarLimits, MemoryIsBoundedOverChoicesAndOverRequests) {
  const GrammarCompiler compiler(tokenizer(), {}, {kEnd}, {.memory = 32 * kMiB});
  std::vector<std::vector<FilterPointer>> requests;
  const auto run_request = [&] {
    for (const FilterPointer& filter :
         requests.emplace_back(compiler.compile(long_enum(0), ReplyStart::content, 128))) {
      feed(*filter, "\"v0");
    }
  };
  EXPECT_TRUE(fails_with(run_request, {"16.0 MiB", "lower 'n'"}));
  EXPECT_ANY_THROW(run_request());
  EXPECT_TRUE(fails_with(run_request, {"all open requests", "32.0 MiB"}));
  EXPECT_LE(compiler.bytes(), 32 * kMiB);
  requests.clear();
  EXPECT_TRUE(feed(*compiler.compile(long_enum(0), ReplyStart::content, 1)[0], "\"v0\"</s>"));
}

TEST(GrammarLimits, ASmallSchemaThatSwellsFailsAlone) {
  // A reference with a keyword beside it is copied, so each level doubles.
  Json schema = {{"$ref", "#/$defs/0"}, {"$defs", {{"40", Json::object()}}}};
  for (int i = 0; i < 40; ++i) {
    const Json next = {{"$ref", fmt::format("#/$defs/{}", i + 1)}, {"type", "object"}};
    schema["$defs"][std::to_string(i)] = {{"type", "object"}, {"properties", {{"a", next}, {"b", next}}}};
  }
  const GrammarCompiler compiler(tokenizer(), {}, {kEnd}, {.memory = 32 * kMiB});
  EXPECT_TRUE(fails_with([&] { compiler.compile(json_grammar(schema), ReplyStart::content, 1); }, {"memory"}));
  EXPECT_EQ(compiler.bytes(), 0);
}

TEST(GrammarLimits, TimeIsBounded) {
  const GrammarCompiler hasty(tokenizer(), {}, {kEnd}, {.compile_time = {}});
  EXPECT_TRUE(fails_with([&] { hasty.compile(long_enum(0), ReplyStart::content, 1); }, {"too long"}));
  const GrammarCompiler compiler(tokenizer(), {}, {kEnd}, {.mask_time = {}, .mask_reserve = {}});
  const FilterPointer filter = compiler.compile(long_enum(0), ReplyStart::content, 1)[0];
  EXPECT_TRUE(fails_with([&] { feed(*filter, "\"v0"); }, {"too long"}));
}

TEST(TokenFilters, ForbidTheEndOfASequence) {
  const auto sequences = std::make_shared<const TokenSequences>(TokenSequences{{5}, {6, 7, 8}});
  const FilterPointer filter = all_of(
      {forbid_sequences(sequences, kVocabulary), nullptr, allow_only(std::vector<int32_t>{5, 6, 7, 8}, kVocabulary)});
  for (const int32_t token : {7, 8, 6, 7}) {
    EXPECT_TRUE(allows(*filter, 8));
    EXPECT_FALSE(allows(*filter, 5) || allows(*filter, 9));
    filter->accept(token);
  }
  EXPECT_FALSE(allows(*filter, 8));
  EXPECT_TRUE(fails_with(
      [&] {
        all_of({forbid_sequences(sequences, kVocabulary), allow_only(std::vector<int32_t>{5}, kVocabulary)})->allowed();
      },
      {"no token"}));
}

TEST(TokenFilters, CloseReasoningThatRunsOverItsBudget) {
  const auto limited = [](bool with_grammar) {
    const FilterPointer inner =
        with_grammar ? compile(choice_grammar({"yes"}), "<think>", ReplyStart::reasoning) : nullptr;
    return limit_reasoning(tokenizer(), choose_markup("<think>", nullptr, "", ""), ReplyStart::reasoning, 3, inner);
  };
  for (const bool with_grammar : {false, true}) {
    EXPECT_TRUE(feed(*limited(with_grammar), "123</think>yes</s>"));
    EXPECT_FALSE(feed(*limited(with_grammar), "1234"));
  }
  const auto addressed = [] {
    return limit_reasoning(tokenizer(), markup_of("<atem:invoke"), ReplyStart::undecided, 3, nullptr);
  };
  EXPECT_TRUE(feed(*addressed(), " to=self<|message|>123<|eom|><|start|>assistant to=user<|message|>yes"));
  EXPECT_FALSE(feed(*addressed(), " to=self<|message|>1234"));
}

}  // namespace
}  // namespace nibble::testing
