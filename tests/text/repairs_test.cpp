#include "support/errors.h"
#include "text/conversations.h"

namespace nibble::testing {
namespace {

constexpr std::string_view kTools =
    R"([{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}, "b": {}}}}}])";
constexpr std::string_view kTwoCalls = R"([{"role": "user", "content": "q"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {"a": 1}}},
                                         {"id": "2", "function": {"name": "g", "arguments": {}}}]},
    {"role": "tool", "tool_call_id": "2", "content": "of g"}, {"role": "tool", "tool_call_id": "1", "content": "of f"}])";

// Shows `body` for each message that meets `condition`.
ChatTemplate each(const std::string& body, const std::string& condition = "true", const std::string& before = "") {
  return {
      before + "{% for m in messages %}{% if " + condition + " %}[{{ m.role }}:" + body + "]{% endif %}{% endfor %}",
      "",
      Json::object(),
      ContentFormat::automatic,
      {.open = "<c>", .close = "</c>", .is_parsed = true}};
}

TEST(Repairs, KeepEverySystemMessage) {
  const Conversation three = chat(R"([{"role": "system", "content": "a"}, {"role": "developer", "content": "b"},
      {"role": "user", "content": "q"}, {"role": "system", "content": [{"type": "text", "text": "c"}]}])");
  EXPECT_EQ(each("{{ m.content }}").render(three), "[system:a][system:b][user:q][system:c]");
  EXPECT_EQ(each("{{ m.content }}", "loop.first or m.role != 'system'").render(three), "[system:a\n\nb][user:q\n\nc]");
  EXPECT_EQ(each("{{ m.content }}", "m.role != 'system'").render(three), "[user:a\n\nb\n\nq\n\nc]");
  EXPECT_EQ(each("{{ raise_exception('late') if m.role == 'system' and not loop.first else m.content }}").render(three),
            "[system:a\n\nb][user:q\n\nc]");
}

TEST(Repairs, LeaveALateSystemMessageWhereTheCachedPromptEnds) {
  const Conversation task = chat(R"([{"role": "system", "content": "s"}, {"role": "user", "content": "q"},
      {"role": "system", "content": "1"}, {"role": "assistant", "content": "a"}, {"role": "tool", "content": "r"},
      {"role": "developer", "content": "2"}, {"role": "assistant", "content": "b"}, {"role": "system", "content": "3"},
      {"role": "user", "content": "on"}])");
  const std::string joined = "[system:s][user:q\n\n1][assistant:a][tool:r\n\n2][assistant:b][user:3\n\non]";
  const auto refuses = [](const std::string& condition) {
    return each("{{ raise_exception('late') if m.role == 'system' and " + condition + " else m.content }}");
  };
  const auto gathers = [](const std::string& which) {
    const std::string text = "messages | selectattr('role', 'eq', 'system') | map(attribute='content') | " + which;
    return each("{{ m.content }}", "m.role != 'system'", "[system:{{ " + text + " }}]");
  };
  EXPECT_EQ(refuses("not loop.first").render(task), joined);
  EXPECT_EQ(refuses("loop.index > 3").render(task), joined);
  EXPECT_EQ(each("{{ m.content }}", "loop.first or m.role != 'system'").render(task), joined);
  EXPECT_EQ(gathers("join").render(task), joined);
  EXPECT_EQ(gathers("list | last").render(task), joined);
  // Only a question cues the assistant.
  EXPECT_EQ(each("{{ m.content }}{{ '>' if m.role == 'user' and loop.last }}").render(task),
            joined.substr(0, joined.size() - 1) + ">]");
}

TEST(Repairs, KeepEveryPart) {
  const Conversation parts = chat(R"([{"role": "user", "content": ["a", "b", "c"]}])");
  const std::string two =
      "{% if m.content is string %}{{ m.content }}{% else %}{{ m.content[:2] | join(attribute='text') }}{% endif %}";
  EXPECT_EQ(each(two).render(parts), "[user:a\nb\nc]");
}

TEST(Repairs, KeepEveryCallAndResult) {
  const std::string first = "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endif %}";
  const std::string separated = "[user:q][assistant:f][tool:of f][assistant:g][tool:of g]";
  EXPECT_EQ(each(first).render(chat(kTwoCalls)), separated);
  EXPECT_EQ(each(first + "{{ raise_exception('one') if m.tool_calls | length > 1 }}").render(chat(kTwoCalls)),
            separated);
  EXPECT_EQ(each("{{ m.tool_calls | join(attribute='function.name') if m.content is none else m.content }}")
                .render(chat(kTwoCalls)),
            "[user:q][assistant:fg][tool:of g][tool:of f]");
  EXPECT_EQ(each("{{ m.content }}", "m.role != 'tool'").render(chat(kTwoCalls)),
            R"([user:q][assistant:<c>{"name": "f", "arguments": {"a": 1}}</c>
<c>{"name": "g", "arguments": {}}</c>][user:<tool_response>
of g
</tool_response>
<tool_response>
of f
</tool_response>])");
}

TEST(Repairs, GiveCallsInAFormThatTheTemplateTakes) {
  const auto calls = [](const std::string& body) {
    return each("{{ m.content }}{% for c in m.tool_calls %}" + body + "{% endfor %}{{ m.tool_call_id }}");
  };
  EXPECT_EQ(calls("{{ c.function.name + c.function.arguments }}").render(chat(kTwoCalls)),
            R"([user:q][assistant:f{"a": 1}g{}][tool:of g2][tool:of f1])");
  EXPECT_EQ(
      calls("{{ c.function.name ~ c.id if c.id | length == 9 else raise_exception('id') }}").render(chat(kTwoCalls)),
      "[user:q][assistant:fcall00000gcall00001][tool:of gcall00001][tool:of fcall00000]");
  EXPECT_TRUE(fails_with([&] { calls("{{ raise_exception('id ' ~ c.id) }}").render(chat(kTwoCalls)); }, {"id 1"}));
}

TEST(Repairs, RefuseAMessageThatCannotBeShown) {
  const Conversation odd = chat(R"([{"role": "user", "content": "q"}, {"role": "critic", "content": "no"}])");
  EXPECT_TRUE(fails_with([&] { each("{{ m.content }}", "m.role != 'critic'").render(odd); }, {"leaves out", "critic"}));
}

TEST(Repairs, ShowToolsAndDocuments) {
  const ChatTemplate plain = each("{{ m.content }}");
  const std::string full = R"([user:You can call these functions:
{"name": "f", "parameters": {"properties": {"a": {}, "b": {}}}}
To call one, write:
<c>{"name": NAME, "arguments": OBJECT}</c>

q])";
  EXPECT_EQ(plain.render(chat(kQuestion, kTools)), full);
  EXPECT_EQ(plain.render(chat(kQuestion, kTools), [](std::string_view text) { return text.size() < 50; }),
            "[user:Tools: f(a, b)\n\nq]");
  EXPECT_EQ(each("{{ m.content }}", "true", "{{ 'tools!' if tools }}").render(chat(kQuestion, kTools)),
            "tools!" + full);
  EXPECT_EQ(each("{{ m.content }}{{ m.tools }}").render(chat(kQuestion, kTools)),
            R"([system:[{"name": "f", "parameters": {"properties": {"a": {}, "b": {}}}}]][user:q])");

  Conversation sources = chat(R"([{"role": "system", "content": "s"}, {"role": "user", "content": "q"}])");
  sources.documents = Json::parse(R"([{"text": "d"}])");
  EXPECT_EQ(plain.render(sources), "[system:s\n\nDocuments:\n{\"text\": \"d\"}][user:q]");
}

TEST(Repairs, DescribeAToolOnlyIfTheTemplateInsists) {
  const auto tools = [](const std::string& shown) {
    return each("{{ m.content }}", "true", "{% for t in tools or [] %}{{ " + shown + " }}{% endfor %}")
        .render(chat(kQuestion, kTools));
  };
  EXPECT_EQ(tools("t.function.name + ':' + t.function.description"), "f:[user:q]");
  EXPECT_EQ(tools("t.function | list"), "['name', 'parameters'][user:q]");
}

}  // namespace
}  // namespace nibble::testing
