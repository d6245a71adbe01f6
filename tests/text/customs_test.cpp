#include "support/errors.h"
#include "support/files.h"
#include "text/chat_model.h"
#include "text/conversations.h"
#include "text/templates/typescript_tools.h"

namespace nibble::testing {
namespace {

constexpr std::string_view kContents = "{% for m in messages %}{{ m.content }}{% endfor %}";

std::string render_with_config(const std::string& source, const Conversation& conversation,
                               const std::string& config = "{}", const ChatOptions& options = {}) {
  const TempFolder folder;
  folder.write("chat_template.jinja", source);
  folder.write("tokenizer_config.json", config);
  return ChatModel(folder.path(), options).chat_template().render(conversation);
}

TEST(Customs, KimisCallsAreNumbered) {
  const std::string source =
      "{# <|tool_calls_section_begin|> #}{% for m in messages %}{{ m.content }}{{ m.tool_call_id }} "
      "{% for c in m.tool_calls %}{{ c.id }}{{ c.function.arguments }} {% endfor %}{% endfor %}";
  EXPECT_EQ(render_with_config(source, chat(R"([
      {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}, {"id": "b", "function": {"name": "g"}}]},
      {"role": "tool", "tool_call_id": "b", "content": "B:"}, {"role": "tool", "tool_call_id": "a", "content": "A:"},
      {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "h"}}, {"id": "a", "function": {"name": "f"}}]},
      {"role": "tool", "tool_call_id": "a", "content": "C:"}, {"role": "tool", "tool_call_id": "a", "content": "D:"},
      {"role": "tool", "tool_call_id": "stray", "content": "E:"}])")),
            " functions.f:0{} functions.g:1{} B:functions.g:1 A:functions.f:0  functions.h:2{} functions.f:3{} "
            "C:functions.h:2 D:functions.f:3 E:stray ");
  const Conversation odd = chat(R"([{"role": "assistant", "tool_calls": [{"function": {"name": 1}}]}])");
  EXPECT_TRUE(fails_with([&] { render_with_config(source, odd); }, {"name", "string"}));
}

TEST(Customs, Olmo3HasToolsInTheSystemMessagesFunctions) {
  const std::string source = "{% for m in messages %}[{{ m.content }}|{{ m.get('functions', 'none') }}]{% endfor %}";
  EXPECT_EQ(render_with_config(source, chat(kQuestion, R"([{"type": "function", "function": {"name": "f"}}])")),
            R"([|[{"name": "f"}]][q|none])");
}

TEST(Customs, AnEffortThatTheTemplateRefusesBecomesTheNearest) {
  const std::string source =
      "{% if reasoning_effort | default('low') not in ['low', 'xhigh'] %}{{ raise_exception('no') }}{% endif %}{{ "
      "messages[0].content }}{{ reasoning_effort }}";
  Conversation conversation = chat(kQuestion);
  for (const auto& [asked, given] : {std::pair("high", "qxhigh"), {"medium", "qlow"}, {"max", "qxhigh"}}) {
    conversation.variables["reasoning_effort"] = asked;
    EXPECT_EQ(render_with_config(source, conversation), given);
  }
}

TEST(Customs, Glm4HasCallsAsMetadata) {
  EXPECT_EQ(
      render_with_config(
          "{# <|observation|> #}{% for m in messages %}[{{ m.role }} {{ m.metadata }}:{{ m.content }}]{% endfor %}",
          chat(R"([{"role": "assistant", "content": "So", "tool_calls": [
                       {"function": {"name": "f", "arguments": "{\"k\":\"é\"}"}}, {"function": {"name": "g"}}]},
                       {"role": "tool", "content": "r"}])")),
      R"([assistant :So][assistant f:{"k": "é"}][assistant g:{}][observation :r])");
}

TEST(Customs, KimisTokenizerSortsTools) {
  const Conversation asked =
      chat(kQuestion, R"([{"type": "function", "function": {"name": "f", "description": "d"}}])");
  const std::string source = "{{ tools | tojson }}" + std::string(kContents);
  EXPECT_EQ(render_with_config(source, asked, R"({"tokenizer_class": "TikTokenTokenizer"})"),
            R"([{"function": {"description": "d", "name": "f"}, "type": "function"}]q)");
  EXPECT_EQ(render_with_config(source, asked),
            R"([{"type": "function", "function": {"name": "f", "description": "d"}}]q)");
}

TEST(Customs, EnableThinkingReachesATemplateThatCallsItThinking) {
  const std::string source = std::string(kContents) + "{{ thinking if thinking is defined else '?' }}";
  Conversation asked = chat(kQuestion);
  EXPECT_EQ(render_with_config(source, asked), "q?");
  EXPECT_EQ(render_with_config(source, asked, "{}", {.template_kwargs = R"({"enable_thinking": true})"}), "qTrue");
  asked.variables = {{"enable_thinking", false}};
  EXPECT_EQ(render_with_config(source, asked, "{}", {.template_kwargs = R"({"thinking": true})"}), "qFalse");
  asked.variables["thinking"] = true;
  EXPECT_EQ(render_with_config(source, asked), "qTrue");
}

TEST(TypescriptTools, DeclareEachKindOfSchema) {
  EXPECT_EQ(typescript_tools(Json::parse(R"([{"function": {"name": "g"}}, {"function": {"name": "f",
      "description": "One.\n\nTwo.", "parameters": {"required": ["z"], "additionalProperties": false, "properties": {
        "z": {"type": "integer", "minimum": 0.5, "maximum": 9, "default": 3},
        "c": {"anyOf": [{"$ref": "#/$defs/P"}, {"type": ["array", "null"]}]},
        "b": {"enum": ["x", true, null], "default": "x"},
        "a": {"type": "array", "minItems": 1, "items": {"type": "string", "description": "An item"}}},
      "$defs": {"P": {"type": "object", "description": "A part", "properties": {"all": {"type": "array"}}}}}}},
      {"function": {"name": "h", "parameters": {"properties": {"next": {"$ref": "#"}}}}}])")),
            R"(# Tools

## functions
namespace functions {
type g = (_: {}) => any;
// A part
interface P {
  all?: Array<any>
}
// One.

// Two.
type f = (_: {
  // maximum: 9, minimum: 0.5
  // Default: 3
  z: number,
  // minItems: 1
  a?: Array<
    // An item
    string
  >,
  // Default: "x"
  b?: "x" | True | None,
  c?: P | Array<any> | null,
  [k: string]: never
}) => any;
interface parameters {
  next?: parameters
}
type h = (_: parameters) => any;
}
)");
}

TEST(TypescriptTools, GiveWayToJsonIfASchemaHasNoSuchForm) {
  const std::string source = "{{ tools_ts_str or tools | tojson }}" + std::string(kContents);
  const auto shown = [&](const std::string& schema) {
    return render_with_config(
        source,
        chat(kQuestion, R"([{"function": {"name": "f", "parameters": {"properties": {"k": )" + schema + "}}}}]"));
  };
  EXPECT_TRUE(shown("{}").ends_with("type f = (_: {\n  k?: any\n}) => any;\n}\nq"));
  for (const char* schema : {R"({"oneOf": []})", R"({"$ref": "#/definitions/K"})", "1"}) {
    EXPECT_TRUE(shown(schema).starts_with("[{")) << schema;
  }
}

}  // namespace
}  // namespace nibble::testing
