#include "support/errors.h"
#include "support/fake_generator.h"
#include "support/files.h"
#include "text/input_processor.h"
#include "text/printers.h"

// The way from a request to its reply that every API and command shares.
namespace nibble::testing {
namespace {

using Kind = ReplyEvent::Kind;
using Events = std::vector<ReplyEvent>;

class Processors : public ::testing::Test {
 protected:
  // What the request makes of these words, the last token of which finishes it.
  Reply reply_to(const GenerationRequest& request, std::string_view words, Finish finish = Finish::stop_token) const {
    const PreparedRequest prepared = inputs.prepare(request);
    OutputProcessor processor(prepared.rules, 0);
    const std::vector<int32_t> tokens = model.tokenizer().encode(words, false);
    Reply reply;
    for (size_t i = 0; i < tokens.size() && !reply.end; ++i) {
      processor.add(
          {.token = ScoredToken{tokens[i]}, .finish = i + 1 == tokens.size() ? std::optional(finish) : std::nullopt});
      reply += processor.take().reply;
    }
    return reply;
  }

  static GenerationRequest chat(std::string_view question) {
    GenerationRequest request;
    request.conversation.emplace().add_user_turn(question);
    return request;
  }

  ChatModel model{tiny_model(),
                  {.chat_template = "{# <tool_call> #}{% for m in messages %}{{ m.content }}|{% endfor %}<think>"}};
  FakeGenerator generator;
  InputProcessor inputs{model, generator, {}};
};

TEST_F(Processors, AConversationRemembersRepliesWithoutTheirReasoning) {
  GenerationRequest request = chat("unanswered");
  request.conversation->add_user_turn("one");
  EXPECT_EQ(model.tokenizer().decode(inputs.tokenize(request)), "one|<think>");
  const Reply reply = reply_to(request, "hm</think>two</s>");
  EXPECT_EQ(reply, (Reply{{{Kind::reasoning, "hm"}, {Kind::content, "two"}}, ReplyEnd{}}));
  request.conversation->add_assistant_turn(reply);
  request.conversation->add_user_turn("three");
  EXPECT_EQ(model.tokenizer().decode(inputs.tokenize(request)), "one|two|three|<think>");
}

TEST_F(Processors, EventsKeepTheirOrderAndOptionsLeaveSomeOut) {
  GenerationRequest request = chat("a");
  request.conversation->tools = Json::parse(R"([{"function": {"name": "f"}}])");
  request.tool_choice = ToolChoice::automatic;
  const std::string words =
      R"(hm</think>one<tool_call>{"name": "f"}</tool_call>two<tool_call>{"name": "g"}</tool_call></s>)";
  const Events shown = {{Kind::content, "one"}, {Kind::call, "f"}, {Kind::arguments, "{}"}, {Kind::content, "two"}};
  Events all = {{Kind::reasoning, "hm"}, {Kind::call, "g"}, {Kind::arguments, "{}"}};
  all.insert(all.begin() + 1, shown.begin(), shown.end());
  EXPECT_EQ(reply_to(request, words), (Reply{all, ReplyEnd{FinishReason::tool_calls}}));
  request.output = {.include_reasoning = false, .parallel_calls = false};
  EXPECT_EQ(reply_to(request, words).events, shown);
}

TEST_F(Processors, ACallThatBreaksOffEndsTheReplyAsIfItWereCut) {
  GenerationRequest request = chat("a");
  request.conversation->tools = Json::parse(R"([{"function": {"name": "f"}}])");
  request.tool_choice = ToolChoice::automatic;
  const std::string sent = R"({"text": "more than enough to be sent at once)";
  const std::string call = R"(<tool_call>{"name": "f", "arguments": )" + sent;
  const Reply cut{{{Kind::call, "f"}, {Kind::arguments, sent}}, ReplyEnd{FinishReason::length}};
  EXPECT_EQ(reply_to(request, "</think>" + call + "</s>"), cut);
  EXPECT_EQ(reply_to(request, "</think>" + call + R"(\uZZZZ"}}</tool_call>Unread.</s>)"), cut);
  request.output = {.stop_strings = {"!"}, .parallel_calls = false};
  EXPECT_EQ(reply_to(request, "</think>" + call + "!</s>"), cut);
  EXPECT_EQ(reply_to(request, R"(</think><tool_call>{"name": "f"}</tool_call>)" + call + "</s>"),
            (Reply{{{Kind::call, "f"}, {Kind::arguments, "{}"}}, ReplyEnd{FinishReason::tool_calls}}));
}

TEST_F(Processors, TheEndSaysWhatStoppedTheReply) {
  const GenerationRequest request{.prompts = {{.text = "a"}}, .output = {.stop_strings = {"34"}}};
  EXPECT_EQ(reply_to(request, "123", Finish::length),
            (Reply{{{Kind::content, "123"}}, ReplyEnd{FinishReason::length}}));
  EXPECT_EQ(reply_to(request, "1234", Finish::length),
            (Reply{{{Kind::content, "12"}}, ReplyEnd{FinishReason::stop, "34"}}));
  EXPECT_EQ(reply_to(request, "12"), (Reply{{{Kind::content, "1"}}, ReplyEnd{FinishReason::stop, 21}}));
}

TEST_F(Processors, ALimitIsLoweredToTheRoomLeft) {
  GenerationRequest request{.prompts = {{.tokens = std::vector<int32_t>(generator.max_context() - 3, 5)}},
                            .default_max_tokens = 4};
  EXPECT_EQ(inputs.prepare(request).requests.at(0).max_tokens, 3);
  request.max_tokens = 4;
  EXPECT_EQ(inputs.prepare(request).requests.at(0).max_tokens, 3);
  request.prompts[0].tokens.resize(generator.max_context());
  EXPECT_TRUE(fails_with([&] { inputs.prepare(request); }, {"maximum context length"}));
}

}  // namespace
}  // namespace nibble::testing
