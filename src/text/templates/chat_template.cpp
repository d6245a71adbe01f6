#include "text/templates/chat_template.h"

#include <algorithm>
#include <ctime>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/bridge.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

constexpr std::string_view kContinueHere = "CONTINUE_FINAL_MESSAGE_TAG ";
constexpr std::string_view kProbe = "content0probe";

std::string run_python(std::string_view name, const Json& arguments) {
  if (name == "dumps") return python_dumps(arguments.at(0), read_dump_options(arguments.at(1)));
  if (name == "strftime_now") return python_strftime(arguments.at(0), std::time(nullptr));
  return python_repr(arguments.at(0));
}

bool python_for_template(BridgeBytes name, BridgeBytes arguments, BridgeSink sink) noexcept {
  try {
    const Json parsed = parse_json(bridge::view(arguments), "a value");
    sink.assign(sink.target, bridge::lend(run_python(bridge::view(name), parsed)));
    return true;
  } catch (const std::exception& error) {
    sink.assign(sink.target, bridge::lend(error.what()));
    return false;
  }
}

// {% generation %} marks text for training. Any block that only emits its body trims whitespace the same way.
std::string without_generation_tags(std::string source) {
  for (size_t tag = source.find("{%"); tag != std::string::npos; tag = source.find("{%", tag + 2)) {
    const size_t word = source.find_first_not_of("+- \t\n", tag + 2);
    const size_t end = source.find_first_of("+- \t\n%", word);
    if (end == std::string::npos) break;
    const std::string keyword = source.substr(word, end - word);
    if (keyword == "generation") source.replace(word, keyword.size(), "if true");
    if (keyword == "endgeneration") source.replace(word, keyword.size(), "endif");
  }
  return source;
}

std::shared_ptr<BridgeTemplate> compile(std::string_view source) {
  // Jinja2 reads every kind of line end as "\n".
  const std::string text = without_generation_tags(replace_all(replace_all(source, "\r\n", "\n"), "\r", "\n"));
  return bridge::create("the chat template cannot be compiled", bridge_template_free, bridge_template_new,
                        bridge::lend(text), kMaxTemplateSteps, python_for_template);
}

Json text_part(std::string_view text) { return {{"type", "text"}, {"text", text}}; }

std::string text_of_part(const Json& part) {
  if (part.is_string()) return part;
  const Json type = part.is_object() ? part.value("type", Json("text")) : Json("text");
  if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal" && type != "thinking") {
    fail("a message has a part of type {}, but this server takes text only: no images, audio, video or files",
         printable(type.dump(), 60));
  }
  const std::string key = type == "refusal" || type == "thinking" ? type.get<std::string>() : "text";
  if (part.contains(key) && part[key].is_string()) return part[key];
  fail("a message has a part without a string in '{}'; this server takes text only", key);
}

// Templates expect an object where the API has JSON text.
void parse_call_arguments(Json& calls) {
  if (!calls.is_array()) fail("'tool_calls' in a message must be a list");
  for (Json& call : calls) {
    if (!call.contains("function") || !call["function"].is_object()) fail("a tool call in a message has no 'function'");
    Json& arguments = call["function"]["arguments"];
    if (arguments.is_string()) {
      const std::string text = arguments;
      arguments = trim(text).empty() ? Json() : parse_client_json(text, "'arguments' of a tool call in a message");
    }
    if (arguments.is_null()) arguments = Json::object();
  }
}

// Templates differ in which of these names they read.
void alias_reasoning(Json& message, bool has_text) {
  for (const char* name : {"reasoning", "reasoning_content", "thinking"}) {
    if (!message.contains(name)) continue;
    const Json text = message[name];
    for (const char* alias : {"reasoning", "reasoning_content"}) message[alias] = text;
    // The templates that read "thinking" refuse a tool call that has content as well.
    if (!message.contains("tool_calls") || !has_text) message["thinking"] = text;
    return;
  }
}

void mark_continuation(Json& message) {
  Json& content = message["content"];
  if (content.empty()) fail("continue_final_message is set, but the final message has no text");
  (content.is_array() ? content.back()["text"] : content).get_ref<std::string&>() += kContinueHere;
}

std::string cut_at_continuation(std::string_view text) {
  const size_t at = text.rfind(trim(kContinueHere));
  if (at == std::string_view::npos) fail("continue_final_message is set, but the chat template drops that message");
  const bool template_trims = !text.substr(at).starts_with(kContinueHere);
  return std::string(template_trims ? trim_right(text.substr(0, at)) : text.substr(0, at));
}

}  // namespace

void Conversation::add_user_turn(std::string_view text) {
  if (!messages.empty() && messages.back()["role"] == "user") messages.erase(messages.size() - 1);
  messages.push_back({{"role", "user"}, {"content", to_valid_utf8(text)}});
}

void Conversation::add_assistant_turn(const Reply& reply) {
  messages.push_back({{"role", "assistant"}, {"content", reply.joined(ReplyEvent::Kind::content)}});
  if (const std::string reasoning = reply.joined(ReplyEvent::Kind::reasoning); !reasoning.empty()) {
    messages.back()["reasoning"] = reasoning;
  }
}

ChatTemplate::ChatTemplate(std::string_view source, std::string_view tool_source, Json variables, ContentFormat format)
    : compiled_(compile(source)),
      compiled_for_tools_(tool_source.empty() ? compiled_ : compile(tool_source)),
      variables_(std::move(variables)),
      knows_developer_role_(contains(source, "developer")) {
  for (const char* role : {"system", "user", "assistant", "tool"}) {
    ContentForms& forms = forms_by_role_[role];
    if (format == ContentFormat::automatic) {
      forms.parts = shows_content(role, Json::array({text_part(kProbe), text_part(kProbe)}));
      forms.string = shows_content(role, kProbe);
      // Some templates for images take nothing but parts, and read only the first.
      if (!forms.string) forms.parts = shows_content(role, Json::array({text_part(kProbe)}));
    } else if (format == ContentFormat::parts) {
      forms = {.string = false, .parts = true};
    }
  }
}

// Whether all the text of such content comes out, and none of the structure around it.
bool ChatTemplate::shows_content(const std::string& role, const Json& content) const {
  const auto turn = [&](const std::string& speaker) {
    const Json filler =
        content.is_array() && !forms_by_role_.at(role).string ? Json::array({text_part("x")}) : Json("x");
    return Json{{"role", speaker}, {"content", speaker == role ? content : filler}};
  };
  Conversation conversation{.add_generation_prompt = false};
  if (role == "system") conversation.messages.push_back(turn("system"));
  conversation.messages.push_back(turn("user"));
  if (role == "assistant" || role == "tool") conversation.messages.push_back(turn("assistant"));
  if (role == "tool") {
    const Json function = {{"name", "f"}, {"arguments", Json::object()}};
    conversation.messages.back()["tool_calls"].push_back(
        {{"id", "abcdefghi"}, {"type", "function"}, {"function", function}});
    conversation.messages.push_back(turn("tool"));
    conversation.messages.back()["tool_call_id"] = "abcdefghi";
  }
  try {
    const std::string text = run(variables_for(std::move(conversation)));
    const size_t shown = (text.size() - replace_all(text, kProbe, "").size()) / kProbe.size();
    return shown >= content.size() && !contains(text, "'text'") && !contains(text, "\"text\"");
  } catch (const Error&) {
    return false;
  }
}

void ChatTemplate::normalize_message(Json& message) const {
  if (!message.contains("role") || !message["role"].is_string()) fail("each message must be an object with a 'role'");
  if (message["role"] == "developer" && !knows_developer_role_) message["role"] = "system";
  for (auto field = message.begin(); field != message.end();) {
    const bool unset = field->is_null() || (field.key() == "tool_calls" && field->empty());
    field = unset ? message.erase(field) : std::next(field);
  }
  if (message.contains("tool_calls")) parse_call_arguments(message["tool_calls"]);

  const auto known = forms_by_role_.find(message["role"].get<std::string>());
  const ContentForms forms = known != forms_by_role_.end() ? known->second : forms_by_role_.at("system");
  Json& content = message["content"];
  if (content.is_null()) content = "";
  if (!content.is_string() && !content.is_array()) fail("'content' in a message must be a string or a list of parts");
  if (forms.parts && (content.is_array() || !forms.string)) {
    Json parts = Json::array();
    for (const Json& part : content) parts.push_back(text_part(text_of_part(part)));
    content = std::move(parts);
  } else if (content.is_array()) {
    std::string joined;
    for (const Json& part : content) joined.append(&part == &content.front() ? "" : "\n").append(text_of_part(part));
    content = std::move(joined);
  }
  alias_reasoning(message, std::any_of(content.begin(), content.end(),
                                       [](const Json& part) { return !text_of_part(part).empty(); }));
}

Json ChatTemplate::variables_for(Conversation conversation) const {
  Json variables = variables_;
  variables.update(conversation.variables);
  variables["add_generation_prompt"] = conversation.add_generation_prompt;
  if (!conversation.documents.is_null() || !variables.contains("documents")) {
    variables["documents"] = std::move(conversation.documents);
  }
  variables["tools"] = std::move(conversation.tools);
  variables["messages"] = std::move(conversation.messages);
  return variables;
}

std::string ChatTemplate::run(const Json& variables) const {
  const BridgeTemplate* compiled = (variables["tools"].is_null() ? compiled_ : compiled_for_tools_).get();
  return bridge::call("the chat template failed", bridge_template_render, compiled,
                      bridge::lend(variables.dump(-1, ' ', false, Json::error_handler_t::replace)), kMaxRenderedBytes);
}

std::string ChatTemplate::render(Conversation conversation) const {
  if (!conversation.messages.is_array() || conversation.messages.empty()) {
    fail("'messages' must be a list of at least one message");
  }
  for (Json& message : conversation.messages) normalize_message(message);
  const bool continues = conversation.continue_final_message;
  if (continues) mark_continuation(conversation.messages.back());
  const std::string text = run(variables_for(std::move(conversation)));
  return continues ? cut_at_continuation(text) : text;
}

}  // namespace nibble
