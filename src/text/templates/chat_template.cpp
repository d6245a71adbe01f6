#include "text/templates/chat_template.h"

#include <algorithm>
#include <utility>

#include "base/log/log.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/templates/customs.h"
#include "text/templates/jinja.h"
#include "text/templates/messages.h"
#include "text/templates/omissions.h"
#include "text/templates/repairs.h"
#include "text/templates/typescript_tools.h"
#include "text/templates/worker_process.h"

namespace nibble {
namespace {

constexpr std::string_view kContinueHere = "CONTINUE_FINAL_MESSAGE_TAG ";
constexpr std::string_view kProbe = "content0probe";
constexpr std::chrono::seconds kMaxProbeTime{1};

// Empty if the template refuses. One that kills its worker is not given another try.
template <class Render>
std::optional<std::string> unless_refused(const Render& render) {
  try {
    return render();
  } catch (const WorkerDied&) {
    throw;
  } catch (const Error&) {
    return std::nullopt;
  }
}

Json text_part(std::string_view text) { return {{"type", "text"}, {"text", text}}; }

std::string text_of_part(const Json& part) {
  if (part.is_string()) return part;
  const Json type = part.is_object() ? part.value("type", Json("text")) : Json("text");
  if (type != "text" && type != "input_text" && type != "output_text" && type != "refusal" && type != "thinking") {
    fail("a message has a part of type {}, but this server takes text only, and images for a model that sees them",
         printable(type.dump(), 60));
  }
  const std::string key = type == "refusal" || type == "thinking" ? type.get<std::string>() : "text";
  if (part.contains(key) && part[key].is_string()) return part[key];
  fail("a message has a part without a string in '{}'; this server takes text only", key);
}

// Templates expect an object where the API has JSON text, which some models encode twice. A call that a model broke
// comes back with every later turn, so it is shown without arguments and not refused.
Json read_arguments(Json arguments) {
  for (int layer = 0; layer < 2 && arguments.is_string(); ++layer) {
    const std::string text = arguments;
    try {
      arguments = parse_client_json(text, "a tool call");
    } catch (const Error&) {
      break;
    }
  }
  return arguments.is_object() ? arguments : Json::object();
}

void normalize_calls(Json& calls) {
  if (!calls.is_array()) fail("'tool_calls' in a message must be a list");
  for (Json& call : calls) {
    if (!call.contains("function") || !call["function"].is_object()) fail("a tool call in a message has no 'function'");
    Json& function = call["function"];
    if (function["name"].is_null()) function["name"] = "";
    Json arguments = read_arguments(std::move(function["arguments"]));
    function["arguments"] = std::move(arguments);
  }
}

void alias_reasoning(Json& message) {
  for (const char* name : kReasoningFields) {
    if (!message.contains(name)) continue;
    const Json text = message[name];
    for (const char* alias : {"reasoning", "reasoning_content"}) message[alias] = text;
    // The templates that read "thinking" refuse a tool call that has content as well.
    if (!message.contains("tool_calls") || text_of(message).empty()) message["thinking"] = text;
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

// Whether a system message after a question adds to the prompt in its place, and the assistant's cue still follows.
bool shows_late_instruction(TryRender render) {
  constexpr size_t kCueBytes = 8;
  constexpr std::string_view kLate = "late0probe";
  Conversation chat;
  chat.messages = {{{"role", "system"}, {"content", "x"}}, {{"role", "user"}, {"content", kProbe}}};
  const std::string before = render(chat).value_or("");
  chat.messages.push_back({{"role", "system"}, {"content", kLate}});
  const std::string after = render(chat).value_or("");
  const size_t question = before.find(kProbe);
  if (question == std::string::npos || after.find(kProbe) != question) return false;
  const size_t cue = std::min(before.size() - question - kProbe.size(), kCueBytes);
  return contains(after.substr(question), kLate) && after.ends_with(before.substr(before.size() - cue));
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

size_t Conversation::count_calls() const {
  size_t count = 0;
  for (const Json& message : messages) count += nibble::count_calls(message);
  return count;
}

ChatTemplate::ChatTemplate(std::string_view source, std::string_view tool_source, Json variables, ContentFormat format,
                           CallForm call_form, Customs customs)
    : source_(source),
      tool_source_(tool_source),
      variables_(with_switch_renamed(std::move(variables))),
      call_form_(call_form),
      customs_(customs) {
  check_jinja_syntax(source);
  if (!tool_source.empty()) check_jinja_syntax(tool_source);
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

  const auto probe_in_form = [this](Conversation conversation) {
    for (Json& message : conversation.messages) choose_content_form(message);
    return probe(std::move(conversation));
  };
  Conversation chat;
  for (const char* role : {"user", "assistant", "user"}) chat.messages.push_back({{"role", role}, {"content", "x"}});
  if (const std::optional<Omissions> lost = find_omissions(chat, probe_in_form)) {
    coverage_ = lost->messages.empty() ? Coverage::whole : Coverage::selective;
  }
  joins_late_instructions_ = !is_selective() && !shows_late_instruction(probe_in_form);
  chat.messages.insert(chat.messages.begin(), Json());
  for (const std::string_view field : {"functions", "tools"}) {
    chat.messages[0] = {{"role", "system"}, {"content", "x"}, {field, kProbe}};
    if (contains(source_, field) && contains(probe_in_form(chat).value_or(""), kProbe)) system_tools_field_ = field;
  }
}

std::optional<std::string> ChatTemplate::probe(Conversation conversation) const {
  return unless_refused([&] { return render_jinja(source_, variables_for(std::move(conversation)), kMaxProbeTime); });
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
  const std::string text = probe(std::move(conversation)).value_or("");
  const size_t shown = (text.size() - replace_all(text, kProbe, "").size()) / kProbe.size();
  return shown >= content.size() && !contains(text, "'text'") && !contains(text, "\"text\"");
}

void ChatTemplate::normalize_message(Json& message) const {
  if (!message.contains("role") || !message["role"].is_string()) fail("each message must be an object with a 'role'");
  if (message["role"] == "developer" && !contains(source_, "developer")) message["role"] = "system";
  for (auto field = message.begin(); field != message.end();) {
    const bool unset = field->is_null() || (field.key() == "tool_calls" && field->empty());
    field = unset ? message.erase(field) : std::next(field);
  }
  if (message.contains("tool_calls")) normalize_calls(message["tool_calls"]);

  Json& content = message["content"];
  if (content.is_null()) content = "";
  if (!content.is_string() && !content.is_array()) fail("'content' in a message must be a string or a list of parts");
  if (content.is_array()) {
    for (Json& part : content) {
      if (!is_placeholder(part)) part = text_part(text_of_part(part));
    }
  }
  alias_reasoning(message);
}

void ChatTemplate::choose_content_form(Json& message) const {
  const auto known = forms_by_role_.find(message["role"].get<std::string>());
  const ContentForms forms = known != forms_by_role_.end() ? known->second : forms_by_role_.at("system");
  Json& content = message["content"];
  if (content.is_array() && !forms.parts) content = text_of(message);
  if (content.is_string() && forms.parts && !forms.string) {
    content = Json::array({text_part(content.get_ref<const std::string&>())});
  }
}

// Kimi's and DeepSeek's templates call "thinking" what the others, and so `reasoning_effort`, call "enable_thinking".
Json ChatTemplate::with_switch_renamed(Json variables) const {
  if (variables.contains("enable_thinking") && contains(source_, " thinking is defined") &&
      !contains(source_, "enable_thinking")) {
    variables.emplace("thinking", Json(variables["enable_thinking"]));
  }
  return variables;
}

Json ChatTemplate::variables_for(Conversation conversation) const {
  Json variables = variables_;
  variables.update(with_switch_renamed(std::move(conversation.variables)));
  if (contains(source_, "tools_ts_str")) variables.emplace("tools_ts_str", typescript_tools(conversation.tools));
  variables["add_generation_prompt"] = conversation.add_generation_prompt;
  if (!conversation.documents.is_null() || !variables.contains("documents")) {
    variables["documents"] = std::move(conversation.documents);
  }
  variables["tools"] = std::move(conversation.tools);
  variables["messages"] = std::move(conversation.messages);
  return variables;
}

// What the template refuses is offered in other forms. If none will do, its first complaint is the one to report.
std::string ChatTemplate::run(Conversation conversation) const {
  const std::string& source = conversation.tools.is_null() || tool_source_.empty() ? source_ : tool_source_;
  for (Json& message : conversation.messages) choose_content_form(message);
  Json variables = variables_for(std::move(conversation));
  const auto render = [&] { return render_jinja(source, variables); };
  try {
    return render();
  } catch (const WorkerDied&) {
    throw;
  } catch (const Error&) {
    const Json effort = contains(source, "reasoning_effort") ? variables.value("reasoning_effort", Json()) : Json();
    for (const std::string_view other : other_efforts(effort)) {
      variables["reasoning_effort"] = other;
      if (auto text = unless_refused(render)) return *std::move(text);
      variables["reasoning_effort"] = effort;
    }
    const Json messages = variables["messages"];
    for (const bool completed : {false, true}) {
      if (completed && !complete_tools(variables["tools"])) break;
      if (auto text = completed ? unless_refused(render) : std::nullopt) return *std::move(text);
      for (const MessageRewrite rewrite : message_rewrites()) {
        if (!rewrite(variables["messages"])) continue;
        if (auto text = unless_refused(render)) return *std::move(text);
        variables["messages"] = messages;
      }
    }
    throw;
  }
}

std::optional<std::string> ChatTemplate::try_run(Conversation conversation) const {
  return unless_refused([&] { return run(std::move(conversation)); });
}

std::string ChatTemplate::finish(Conversation conversation) const {
  if (!conversation.continue_final_message) return run(std::move(conversation));
  mark_continuation(conversation.messages.back());
  return cut_at_continuation(run(std::move(conversation)));
}

std::string ChatTemplate::render(Conversation conversation, const std::function<bool(std::string_view)>& fits) const {
  if (!conversation.messages.is_array() || conversation.messages.empty()) {
    fail("'messages' must be a list of at least one message");
  }
  for (Json& message : conversation.messages) normalize_message(message);
  if (joins_late_instructions_) join_late_instructions(conversation.messages);
  if (customs_.sorted_tools) sort_keys(conversation.tools);
  if (customs_.numbered_call_ids) number_calls(conversation.messages);
  if (customs_.calls_as_metadata) write_calls_as_metadata(conversation.messages);
  const auto attempt = [this](Conversation trial) { return try_run(std::move(trial)); };
  const Omissions lost =
      coverage_ == Coverage::whole ? find_omissions(conversation, attempt).value_or(Omissions()) : Omissions();
  if (lost.messages.empty() && !lost.tools && !lost.documents) return finish(std::move(conversation));

  const auto render_whole = [&](bool brief) {
    Conversation whole = conversation;
    restore_messages(whole, lost, call_form_, brief, attempt);
    if (lost.documents) write_documents_into_prompt(whole);
    if (lost.tools && !system_tools_field_.empty()) attach_tools_to_system_message(whole, system_tools_field_);
    if (lost.tools && system_tools_field_.empty()) write_tools_into_prompt(whole, call_form_, brief);
    return finish(std::move(whole));
  };
  std::string full = render_whole(false);
  if (!fits || fits(full)) return full;
  std::string brief = render_whole(true);
  if (!fits(brief)) return full;
  log_warning(
      "the chat template does not show tools or calls, and the context has no room to add them in full. This request's "
      "prompt has only the tools' signatures, and no earlier calls.");
  return brief;
}

}  // namespace nibble
