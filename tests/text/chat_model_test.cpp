#include "text/chat_model.h"

#include "support/errors.h"
#include "support/files.h"
#include "text/reply/markup.h"
#include "text/templates/chat_template.h"

namespace nibble::testing {
namespace {

std::string render_in(const TempFolder& folder, bool with_tools = false) {
  Conversation conversation;
  conversation.messages = Json::parse(R"([{"role": "user", "content": "a"}])");
  if (with_tools) conversation.tools = Json::array();
  return ChatModel(folder.path()).chat_template().render(conversation);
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

TEST(ChatModel, LoadsDespiteATemplateThatNeverEnds) {
  const TempFolder folder;
  folder.write("chat_template.jinja", "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}");
  const ChatModel model(folder.path());
  EXPECT_TRUE(fails_with([&] { model.chat_template(); }, {"processor time", "--chat-template"}));
}

TEST(ChatModel, WarnsOfATemplateThatPicksItsTurns) {
  const TempFolder folder;
  folder.write("chat_template.jinja", "{{ messages[-1].content }}");
  EXPECT_NE(ChatModel(folder.path()).template_fault().find("leaves out"), std::string::npos);
  EXPECT_EQ(render_in(folder), "a");
  EXPECT_EQ(ChatModel(tiny_model()).template_fault(), "");
}

TEST(ChatModel, AddsTheTokenizersEndToken) {
  EXPECT_EQ(ChatModel(tiny_model()).end_tokens({7}), (std::vector<int32_t>{7, 2}));
}

}  // namespace
}  // namespace nibble::testing
