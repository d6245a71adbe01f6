#include "text/templates/chat_template.h"

#include <ctime>

#include "support/errors.h"
#include "support/files.h"
#include "text/chat_model.h"

namespace nibble::testing {
namespace {

std::string render(const std::string& source, std::string_view messages, ChatOptions options = {}) {
  options.chat_template = source;
  Conversation conversation;
  conversation.messages = Json::parse(messages);
  return ChatModel(tiny_model(), options).chat_template().render(conversation);
}

TEST(ChatTemplate, ContinuesAMessageAsTransformers) {
  const Json cases = read_json_file(data_folder() / "text/continuations.json");
  ASSERT_FALSE(cases.empty());
  for (const Json& one : cases) {
    SCOPED_TRACE(one["template"].get<std::string>());
    const ChatModel model(tiny_model(), {.chat_template = one["template"]});
    Conversation conversation{.add_generation_prompt = false, .continue_final_message = true};
    conversation.messages = one["messages"];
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

TEST(ChatTemplate, ShowsABrokenCallWithoutItsArguments) {
  const auto shown = [](const Json& arguments) {
    const Json call = {{"function", {{"name", "f"}, {"arguments", arguments}}}};
    const Json message = {{"role", "assistant"}, {"tool_calls", Json::array({call})}};
    return render("{{ messages[0].tool_calls[0].function.arguments }}", Json::array({message}).dump());
  };
  for (const char* broken : {R"({"city": "Os)", "[1]", "7", "null", "{}{}"}) EXPECT_EQ(shown(broken), "{}") << broken;
  EXPECT_EQ(shown(std::string(500, '[') + std::string(500, ']')), "{}");
  EXPECT_EQ(shown(R"("{\"k\": 1}")"), "{'k': 1}");
}

TEST(ChatTemplate, KnowsTheDateAndDefaultVariables) {
  const std::string user = R"([{"role": "user", "content": "a"}])";
  const std::time_t before = std::time(nullptr);
  const std::time_t shown = std::stoll(render("{{ strftime_now('%s') }}", user));
  EXPECT_TRUE(shown >= before && shown <= std::time(nullptr));
  EXPECT_EQ(render("{{ mood }}{{ bos_token }}", user, {.template_kwargs = R"({"mood": "calm"})"}), "calm<s>");
}

}  // namespace
}  // namespace nibble::testing
