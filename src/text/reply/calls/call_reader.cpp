#include "text/reply/calls/call_reader.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "text/reply/calls/tool_schema.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

constexpr std::array kArgumentsKeys = {"arguments", "parameters", "args"};

// Kimi writes a call's id, functions.f:0, in place of its name.
std::string_view name_in_id(std::string_view id) {
  constexpr std::string_view kNamespace = "functions.";
  const size_t colon = id.find_last_not_of("0123456789");
  if (colon != std::string_view::npos && id[colon] == ':') id = id.substr(0, colon);
  return id.substr(id.starts_with(kNamespace) ? kNamespace.size() : 0);
}

// With no <arg_key> between them, a name and a key run together. The key is given back.
std::string_view without_first_key(Cursor& in, size_t start, std::string_view joined, const Json& tools) {
  for (const std::string_view name : tool_names(tools)) {
    if (!joined.starts_with(name) || !has_parameter(tools, name, std::string(joined.substr(name.size())))) continue;
    in.move_to(start + in.since(start).rfind(joined) + name.size());
    return name;
  }
  return "";
}

std::string_view take_function_name(Cursor& in, const Json& tools) {
  if (!in.take("call:") && !in.take("<call>")) in.take(":");
  const size_t start = in.position();
  std::string_view name = in.take_name();
  if (in.take(deepseek_markers::kSeparator) && name == "function" && !in.next_is("{")) name = in.take_name();
  if (in.take(kimi_markers::kArguments)) return name_in_id(name);
  if (in.take("[CALL_ID]")) in.take_name();
  in.take("[ARGS]");
  return in.next_is("</arg_key>") ? without_first_key(in, start, name, tools) : name;
}

// From the members of a call other than its name.
std::optional<Json> json_arguments(const Json& tools, std::string_view name, Json members) {
  // A tool's definition looks like a call.
  if (members.contains("description") && members.contains("parameters")) return std::nullopt;
  std::optional<Json> arguments(std::in_place, Json::object());
  bool given = false;
  for (const char* key : kArgumentsKeys) {
    if (given || !members.contains(key) || members[key].is_null()) continue;
    given = true;
    const Json& value = members[key];
    if (!value.is_string()) {
      arguments.emplace(value);
    } else if (!value.get_ref<const std::string&>().empty()) {
      arguments = read_literal(value.get_ref<const std::string&>());
    }
    members.erase(key);
  }
  if (!arguments || !arguments->is_object()) return std::nullopt;
  // Arguments may also stand beside the name, or after a brace that came too early.
  for (const auto& [key, value] : members.items()) {
    const bool of_the_call = key == "id" || (key == "type" && value == "function") || value.is_null();
    if (!(given && of_the_call) && has_parameter(tools, name, key)) {
      arguments->emplace(key, Json(value));
    } else if (!given && !of_the_call) {
      return std::nullopt;
    }
  }
  return arguments;
}

std::string without_braces(const Json& object) {
  const std::string json = python_dumps(object);
  return json.substr(1, json.size() - 2);
}

}  // namespace

bool take_fence(Cursor& in) {
  if (!in.take(kFence)) return false;
  in.take("json");
  return true;
}

std::optional<JsonCallHead> take_json_head(Cursor& in) {
  std::optional<std::string> name;
  while (std::optional<std::string> key = take_string(in)) {
    if (!in.take(":")) break;
    if (name && std::ranges::count(kArgumentsKeys, *key) > 0) return JsonCallHead{*std::move(name), *std::move(key)};
    if (key != "name" && key != "type" && key != "id") break;
    std::optional<std::string> value = take_string(in);
    if (!value || !in.take(",")) break;
    if (key == "name") name = std::move(value);
  }
  return std::nullopt;
}

Reading CallReader::step(Cursor& in, std::string& members) {
  std::string piece;
  State next = State::failed;
  switch (state_) {
    case State::head: next = recipient_.empty() ? read_head(in, piece) : read_message_head(in); break;
    case State::arguments: next = read_arguments(in, piece); break;
    case State::tail: next = read_tail(in, piece); break;
    case State::done:
    case State::failed: break;
  }
  if (next == State::done && recipient_.empty() && !in.take(deepseek_markers::kCallEnd)) {
    in.take(kimi_markers::kCallEnd);
  }
  if (in.starved()) return Reading::unfinished;
  state_ = next;
  if (next == State::failed) return Reading::failed;
  members += piece;
  has_members_ = has_members_ || !piece.empty();
  return next == State::done ? Reading::done : Reading::unfinished;
}

CallReader::State CallReader::read_head(Cursor& in, std::string& members) {
  head_ = {};
  if (!in.take(deepseek_markers::kCallBegin)) in.take(kimi_markers::kCallBegin);
  if (!in.take("{")) return read_named_head(in);
  head_.doubled = in.take("{");
  const size_t start = in.position();
  if (const std::optional<JsonCallHead> json = take_json_head(in); json && in.take("{")) {
    head_.name = offered_name(tools_, json->name);
    head_.arguments_key = json->arguments_key;
    return begin_literal("}");
  }
  in.move_to(start);
  return read_unusual_json(in, members);
}

// A name, and then arguments in brackets or between tags.
CallReader::State CallReader::read_named_head(Cursor& in) {
  const std::optional<std::string_view> tagged = take_named_tag(in, syntax_.tags.function);
  head_.name = offered_name(tools_, tagged ? *tagged : take_function_name(in, tools_));
  if (head_.name.empty()) return State::failed;
  head_.fenced = take_fence(in);
  const bool round = in.take("(");
  const bool curly = in.take("{");
  head_.parenthesized = round && curly;
  if (round || curly) return begin_literal(curly ? "}" : ")");
  arguments_.emplace<TaggedArguments>(syntax_.tags, tools_, head_.name);
  return State::arguments;
}

CallReader::State CallReader::read_message_head(Cursor& in) {
  head_.name = recipient_;
  if (in.at_models_end()) return State::done;
  return in.take("{") ? begin_literal("}") : State::failed;
}

// Its name comes late, or its arguments are no object of their own, so it is read in one step.
CallReader::State CallReader::read_unusual_json(Cursor& in, std::string& members) {
  const size_t start = in.position();
  std::optional<Json> call = take_members(in, "}", /*lenient=*/false);
  const bool slipped = !call && !in.starved();
  if (slipped) {
    in.move_to(start);
    call = take_members(in, "}", /*lenient=*/true);
  }
  if (!call) return State::failed;
  if (head_.doubled) in.take("}");
  if (call->contains("function") && (*call)["function"].is_object()) call.emplace(Json(call->at("function")));
  const char* name_key = call->contains("name") ? "name" : "function";
  if (!(*call)[name_key].is_string()) return State::failed;
  head_.name = offered_name(tools_, call->at(name_key).get_ref<const std::string&>());
  call->erase(name_key);
  const std::optional<Json> arguments = json_arguments(tools_, head_.name, std::move(*call));
  if (head_.name.empty() || !arguments || (slipped && !is_lenient())) return State::failed;
  members = without_braces(*arguments);
  return State::done;
}

CallReader::State CallReader::begin_literal(std::string_view close) {
  arguments_.emplace<LiteralReader>(close, is_lenient());
  return head_.name.empty() ? State::failed : State::arguments;
}

CallReader::State CallReader::read_arguments(Cursor& in, std::string& members) {
  const Reading reading = std::visit([&](auto& reader) { return reader.step(in, members); }, arguments_);
  if (reading == Reading::unfinished) return State::arguments;
  return reading == Reading::done ? State::tail : State::failed;
}

CallReader::State CallReader::read_tail(Cursor& in, std::string& members) const {
  if (!recipient_.empty()) {
    in.skip_any_of(" \t\r\n}]");
    return in.at_end() ? State::done : State::failed;
  }
  if (!head_.arguments_key.empty()) return read_json_tail(in, members);
  if (head_.parenthesized && !take_close(in, ")", is_lenient())) return State::failed;
  if (head_.fenced) in.take(kFence);
  const bool closed = in.take(syntax_.tags.function_close);
  const bool is_name_alone = !closed && !has_members_ && std::holds_alternative<TaggedArguments>(arguments_);
  return !is_name_alone || is_whole_without_arguments(in) ? State::done : State::failed;
}

CallReader::State CallReader::read_json_tail(Cursor& in, std::string& members) const {
  if (!take_close(in, "}", is_lenient())) {
    std::optional<Json> others = in.take(",") ? take_members(in, "}", is_lenient()) : std::nullopt;
    if (!others) return State::failed;
    (*others)[head_.arguments_key] = Json::object();
    const std::optional<Json> more = json_arguments(tools_, head_.name, std::move(*others));
    if (!more) return State::failed;
    if (!more->empty()) members = (has_members_ ? ", " : "") + without_braces(*more);
  }
  if (head_.doubled) in.take("}");
  return State::done;
}

bool CallReader::is_lenient() const { return !recipient_.empty() || has_tool(tools_, head_.name); }

// A name alone may be any word, or a call that breaks off.
bool CallReader::is_whole_without_arguments(Cursor& in) const {
  if (!has_tool(tools_, head_.name)) return false;
  if (in.at_end()) return in.at_models_end() && !has_parameters(tools_, head_.name);
  return at_call_boundary(in, syntax_.tags) || in.next_is(kBracedCalls.close) ||
         in.next_is(deepseek_markers::kCallEnd) || in.next_is(kimi_markers::kCallEnd);
}

}  // namespace nibble
