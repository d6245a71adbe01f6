#include "text/chat_model.h"

#include <ctime>
#include <random>

#include "base/utf8.h"
#include "support/errors.h"
#include "support/files.h"
#include "text/chat_template.h"
#include "text/detokenizer.h"
#include "text/markup.h"
#include "text/printers.h"

namespace nibble::testing {
namespace {

std::filesystem::path tiny_model() { return data_folder() / "checkpoints/plain-llama"; }

std::string render(const std::string& source, std::string_view messages, ChatOptions options = {}) {
  options.chat_template = source;
  Conversation conversation;
  conversation.messages = Json::parse(messages);
  return ChatModel(tiny_model(), options).chat_template().render(conversation);
}

std::string render_in(const TempFolder& folder, bool with_tools = false) {
  Conversation conversation;
  conversation.messages = Json::parse(R"([{"role": "user", "content": "a"}])");
  if (with_tools) conversation.tools = Json::array();
  return ChatModel(folder.path()).chat_template().render(conversation);
}

TEST(Tokenizer, EncodesAndDecodesAsTransformers) {
  const Json cases = read_json_file(data_folder() / "text/encodings.json");
  ASSERT_FALSE(cases.empty());
  for (const Json& one : cases) {
    SCOPED_TRACE(one.dump());
    const ChatModel model(data_folder() / one["folder"].get<std::string>());
    const auto ids = one["ids"].get<std::vector<int32_t>>();
    EXPECT_EQ(model.tokenizer().encode(one["text"].get<std::string>(), one["special"].get<bool>()), ids);
    EXPECT_EQ(model.tokenizer().decode(ids), one["decoded"].get<std::string>());
  }
}

TEST(Tokenizer, IdsOutsideTheVocabularyAreNoText) {
  const ChatModel model(tiny_model());
  EXPECT_EQ(model.tokenizer().decode(std::vector<int32_t>{-1, 4, 320, 1 << 30}), "!");
  EXPECT_EQ(Detokenizer(model.tokenizer()).push(100000), "");
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  EXPECT_TRUE(fails_with([] { ChatModel(tiny_model()).tokenizer().encode("a\xFF", false); }, {"utf-8"}));
}

TEST(Detokenizer, GivesWholeCharactersThatSumToTheDecodedText) {
  const ChatModel model(tiny_model());
  const Tokenizer& tokenizer = model.tokenizer();
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    std::vector<int32_t> tokens = tokenizer.encode("é日🙂", false);
    for (int i = 0; i < round % 8; ++i) tokens.insert(tokens.begin() + random() % tokens.size(), random() % 330);
    Detokenizer detokenizer(tokenizer, false);
    std::string text;
    for (const int32_t token : tokens) {
      const std::string piece = detokenizer.push(token);
      ASSERT_NO_THROW(Json(piece).dump());  // which checks UTF-8
      text += piece;
    }
    EXPECT_EQ(text + detokenizer.finish(), tokenizer.decode(tokens));
  }
}

TEST(Detokenizer, KeepsALeadingSpaceAndChosenSpecialTokens) {
  const ChatModel model(data_folder() / "text/sentencepiece");
  Detokenizer detokenizer(model.tokenizer(), true, {2});
  std::string text;
  for (const int32_t token : model.tokenizer().encode("Hello<late></s>", true)) text += detokenizer.push(token);
  EXPECT_EQ(text, " Hello</s>");
}

TEST(Utf8, ReplacesEachIllFormedRunOnce) {
  EXPECT_EQ(to_valid_utf8("a\xE6\x97z\xC0\x80\xED\xA0\x80\xF4\x90\xF0\x9F\x99"), "a�z��������");
}

TEST(StopStrings, CutAtTheFirstToCompleteHoweverTheTextArrives) {
  const std::vector<std::string> stops = {"abab", "bac", "cc", "acc"};
  std::mt19937 random(2);
  for (int round = 0; round < 2000; ++round) {
    std::string text;
    for (int i = 0; i < 12; ++i) text += "abc"[random() % 3];
    const bool include = round % 2 == 1;
    std::string expected = text;
    std::optional<std::string> hit;
    for (size_t end = 1; end <= text.size() && !hit; ++end) {
      for (const std::string& stop : stops) {
        if (text.substr(0, end).ends_with(stop)) hit = stop;
      }
      if (hit) expected = text.substr(0, include ? end : end - hit->size());
    }

    StopStrings scanner(stops, include);
    std::string seen;
    for (size_t at = 0, size = 0; at < text.size(); at += size) {
      seen += scanner.push(text.substr(at, size = 1 + random() % 5));
    }
    EXPECT_EQ(seen + scanner.finish(), expected) << text;
    EXPECT_EQ(scanner.hit(), hit) << text;
  }
}

TEST(ChatTemplate, RendersAsTransformers) {
  const Json cases = read_json_file(data_folder() / "text/renderings.json");
  ASSERT_FALSE(cases.empty());
  for (const Json& one : cases) {
    SCOPED_TRACE(one["template"].get<std::string>());
    const ChatModel model(tiny_model(), {.chat_template = one["template"]});
    Conversation conversation{.add_generation_prompt = false, .continue_final_message = one["continued"]};
    conversation.messages = one["messages"];
    conversation.tools = one["tools"];
    EXPECT_EQ(model.chat_template().render(conversation), one["text"].get<std::string>());
  }
}

TEST(ChatTemplate, GetsContentInAFormThatItCanRead) {
  const std::string as_string = "{% for m in messages %}{{ m.content }}{% endfor %}";
  const std::string as_parts = "{% for m in messages %}{% for p in m.content %}[{{ p.text }}]{% endfor %}{% endfor %}";
  const std::string as_either =
      "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}[{{ p.text "
      "}}]{% endfor %}{% endif %}{% endfor %}";
  const std::string plain = R"([{"role": "user", "content": "a"}])";
  const std::string parts = R"([{"role": "user", "content": [{"type": "text", "text": "a"}, "b"]}])";
  EXPECT_EQ(render(as_string, parts), "a\nb");
  EXPECT_EQ(render(as_parts, plain), "[a]");
  EXPECT_EQ(render(as_either, plain), "a");
  EXPECT_EQ(render(as_either, parts), "[a][b]");
  EXPECT_EQ(render(as_either, plain, {.content_format = "openai"}), "[a]");
  EXPECT_EQ(render(as_either, parts, {.content_format = "string"}), "a\nb");
}

TEST(ChatTemplate, GetsMessagesAsTemplatesExpectThem) {
  const std::string source =
      "{% for m in messages %}{{ m.role }}:{{ m.content }}:{{ m.reasoning_content }}:{{ 'tool_calls' in m and "
      "m.tool_calls[0].function.arguments }} {% endfor %}";
  EXPECT_EQ(render(source, R"([{"role": "developer", "content": "a", "tool_calls": []},
      {"role": "assistant", "content": null, "reasoning": "r", "tool_calls": [{"function": {"name": "f", "arguments": "{\"k\": 1}"}}]},
      {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": ""}}]}])"),
            "system:a::False assistant::r:{'k': 1} assistant:::{} ");
}

TEST(ChatTemplate, ReportsWhatIsWrong) {
  const std::string user = R"([{"role": "user", "content": "a"}])";
  EXPECT_TRUE(fails_with([&] { render("{{ raise_exception('no users') }}", user); }, {"no users"}));
  EXPECT_TRUE(fails_with([&] { render("{% if %}", user); }, {"cannot be compiled"}));
  EXPECT_TRUE(fails_with([&] { render("{{ 1 }}", R"([{"role": "user", "content": [{"type": "image_url"}]}])"); },
                         {"image_url", "text only"}));
  EXPECT_TRUE(fails_with([&] { render("{{ 1 }}", R"([{"content": "a"}])"); }, {"'role'"}));
  EXPECT_TRUE(fails_with([&] { render("{{ 1 }}", "[]"); }, {"at least one"}));
}

TEST(ChatTemplate, BoundsItsWork) {
  const auto run = [](const std::string& source) {
    render(source, R"([{"role": "user", "content": "a"}])", {.content_format = "string"});
  };
  EXPECT_TRUE(fails_with([&] { run("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"); },
                         {"fuel"}));
  EXPECT_TRUE(
      fails_with([&] { run("{% for i in range(99999) %}{{ 'x' * 99999 }}{% endfor %}"); }, {"template failed"}));
  EXPECT_TRUE(fails_with([&] { run("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"); }, {"recursion"}));
}

TEST(ChatTemplate, KnowsTheDateAndDefaultVariables) {
  const std::string user = R"([{"role": "user", "content": "a"}])";
  const std::time_t before = std::time(nullptr);
  const std::time_t shown = std::stoll(render("{{ strftime_now('%s') }}", user));
  EXPECT_TRUE(shown >= before && shown <= std::time(nullptr));
  EXPECT_EQ(render("{{ mood }}{{ bos_token }}", user, {.template_kwargs = R"({"mood": "calm"})"}), "calm<s>");
}

TEST(ChatModel, FindsTheTemplateWhereverItIsKept) {
  const TempFolder folder;
  folder.write("chat_template.json", R"({"chat_template": "processor"})");
  EXPECT_EQ(render_in(folder), "processor");
  folder.write("tokenizer_config.json", R"({"bos_token": null, "chat_template": [
      {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain{{ bos_token }}"}]})");
  EXPECT_EQ(render_in(folder), "plain");
  EXPECT_EQ(render_in(folder, true), "tools");
  folder.write("special_tokens_map.json", R"({"bos_token": {"content": "<b>"}})");
  folder.write("chat_template.jinja", "\xEF\xBB\xBF{{ bos_token }}file\r\n");
  EXPECT_EQ(render_in(folder), "<b>file");
}

TEST(ChatModel, ReportsWhatIsMissingOnlyWhereItIsNeeded) {
  const TempFolder folder;
  const ChatModel bare(folder.path());
  EXPECT_TRUE(fails_with([&] { bare.tokenizer(); }, {"tokenizer.json"}));
  EXPECT_TRUE(fails_with([&] { bare.chat_template(); }, {"no chat template", "--chat-template"}));
  EXPECT_TRUE(fails_with([&] { ChatModel(folder.path(), {.chat_template = "missing.jinja"}); }, {"missing.jinja"}));
  EXPECT_TRUE(fails_with([&] { ChatModel(folder.path(), {.tool_call_parser = "nope"}); }, {"nope", "hermes"}));
  folder.write("chat_template.jinja", "{% for %}");
  EXPECT_TRUE(fails_with([&] { ChatModel(folder.path()).chat_template(); }, {"cannot be compiled"}));
  folder.write("tokenizer.json", R"({"model": )");
  EXPECT_TRUE(fails_with([&] { ChatModel{folder.path()}; }, {"tokenizer.json", "not a usable tokenizer"}));
}

TEST(ChatModel, AddsTheTokenizersEndToken) {
  EXPECT_EQ(ChatModel(tiny_model()).end_tokens({7}), (std::vector<int32_t>{7, 2}));
}

TEST(Chat, RemembersRepliesWithoutTheirReasoning) {
  const ChatModel model(tiny_model(), {.chat_template = "{% for m in messages %}{{ m.content }}|{% endfor %}<think>"});
  Chat chat(model);
  chat.ask("unanswered");
  EXPECT_EQ(model.tokenizer().decode(chat.ask("one")), "one|<think>");
  Reply reply;
  for (const int32_t token : model.tokenizer().encode("hm</think>two", false)) reply += chat.hear(token);
  reply += chat.finish();
  EXPECT_EQ(reply, (Reply{"hm", "two"}));
  EXPECT_EQ(model.tokenizer().decode(chat.ask("three")), "one|two|three|<think>");
}

}  // namespace
}  // namespace nibble::testing
