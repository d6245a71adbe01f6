#include "text/grammar/grammar.h"

#include <nlohmann/json.hpp>

#include "support/errors.h"
#include "support/files.h"
#include "text/chat_model.h"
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

FilterPointer compile(const Grammar& grammar, std::string_view sign = "", ReplyStart start = ReplyStart::content) {
  return GrammarCompiler(tokenizer(), choose_markup(sign, nullptr, "", ""), {kEnd}).compile(grammar, start, 2).back();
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
}

}  // namespace
}  // namespace nibble::testing
