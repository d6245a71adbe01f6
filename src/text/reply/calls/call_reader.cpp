#include "text/reply/calls/call_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/reply/calls/literal_reader.h"
#include "text/reply/calls/tagged_arguments.h"
#include "text/reply/calls/tool_schema.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

constexpr std::string_view kFence = "```";

// Kimi writes a call's id, functions.f:0, in place of its name.
std::string_view name_in_id(std::string_view id) {
  constexpr std::string_view kNamespace = "functions.";
  const size_t colon = id.find_last_not_of("0123456789");
  if (colon != std::string_view::npos && id[colon] == ':') id = id.substr(0, colon);
  return id.substr(id.starts_with(kNamespace) ? kNamespace.size() : 0);
}

class CallReader {
 public:
  CallReader(std::string_view& text, const CallSyntax& syntax, const Json& tools, bool lenient)
      : text_(text), reader_(text, lenient), syntax_(syntax), tools_(tools), lenient_(lenient) {}

  std::vector<ToolCall> read() {
    const bool fenced = take_fence();
    if (!(reader_.take("[") ? take_list() : take_series())) return {};
    if (fenced) reader_.take(kFence);
    return std::move(calls_);
  }

 private:
  bool take_fence() {
    if (!reader_.take(kFence)) return false;
    reader_.take("json");
    return true;
  }

  bool take_list() {
    while (!reader_.take("]")) {
      if (!take_call()) return false;
      if (reader_.take_close("]")) break;
      if (!reader_.take(",")) return false;
    }
    return true;
  }

  bool take_series() {
    if (!take_call()) return false;
    std::string_view rest = text_;
    while (reader_.take(",") || reader_.take(";") || reader_.next_is("{") || reader_.next_is("<") ||
           reader_.next_is("call:") || at_next_line()) {
      const bool trailing = trim_left(text_).empty();
      if (!trailing && !take_call()) break;
      rest = text_;
    }
    text_ = rest;
    return true;
  }

  // Of a call in Python's form, since a tool's name alone may begin any text.
  bool at_next_line() const {
    std::string_view rest = text_;
    return syntax_.line_for_each && !LiteralReader(rest).take_name().empty() && rest.starts_with('(');
  }

  bool take_call() {
    if (!reader_.take(deepseek_markers::kCallBegin)) reader_.take(kimi_markers::kCallBegin);
    if (!(reader_.next_is("{") ? take_json_call() : take_named_call())) return false;
    if (!reader_.take(deepseek_markers::kCallEnd)) reader_.take(kimi_markers::kCallEnd);
    return true;
  }

  bool add(std::string_view name, const std::optional<Json>& arguments) {
    if (name.empty() || !arguments || !arguments->is_object()) return false;
    calls_.push_back({std::string(name), python_dumps(*arguments)});
    return true;
  }

  // {"name": "f", "arguments": {"k": 1}}
  bool take_json_call() {
    reader_.take("{");
    const bool doubled = reader_.take("{");  // as Qwen 2.5's prompt shows it
    std::optional<Json> call = reader_.take_object("}");
    if (!call) return false;
    if (doubled) reader_.take("}");
    if (call->contains("function") && (*call)["function"].is_object()) call.emplace(Json(call->at("function")));
    const char* name_key = call->contains("name") ? "name" : "function";
    if (!(*call)[name_key].is_string()) return false;
    const std::string name(offered_name(tools_, call->at(name_key).get_ref<const std::string&>()));
    call->erase(name_key);
    return add(name, json_arguments(name, std::move(*call)));
  }

  // From the members of a call other than its name.
  std::optional<Json> json_arguments(std::string_view name, Json members) const {
    // A tool's definition looks like a call.
    if (members.contains("description") && members.contains("parameters")) return std::nullopt;
    std::optional<Json> arguments(std::in_place, Json::object());
    bool given = false;
    for (const char* key : {"arguments", "parameters", "args"}) {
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
      if (!(given && of_the_call) && has_parameter(tools_, name, key)) {
        arguments->emplace(key, Json(value));
      } else if (!given && !of_the_call) {
        return std::nullopt;
      }
    }
    return arguments;
  }

  std::string_view take_function_name() {
    if (!reader_.take("call:") && !reader_.take("<call>")) reader_.take(":");
    std::string_view name = reader_.take_name();
    if (reader_.take(deepseek_markers::kSeparator) && name == "function" && !reader_.next_is("{")) {
      name = reader_.take_name();
    }
    if (reader_.take(kimi_markers::kArguments)) return name_in_id(name);
    if (reader_.take("[CALL_ID]")) reader_.take_name();
    reader_.take("[ARGS]");
    return reader_.next_is("</arg_key>") ? without_first_key(name) : name;
  }

  // With no <arg_key> between them, a name and a key run together.
  std::string_view without_first_key(std::string_view joined) {
    for (const std::string_view name : tool_names(tools_)) {
      if (!joined.starts_with(name) || !has_parameter(tools_, name, std::string(joined.substr(name.size())))) continue;
      text_ = {joined.data() + name.size(), text_.data() + text_.size()};
      return name;
    }
    return "";
  }

  // A name, and then arguments in brackets or between tags.
  bool take_named_call() {
    const std::optional<std::string_view> tagged = take_named_tag(text_, syntax_.tags.function);
    const std::string_view name = offered_name(tools_, tagged ? *tagged : take_function_name());
    if (name.empty()) return false;
    const bool fenced = take_fence();
    const bool bracketed = reader_.next_is("{") || reader_.next_is("(");
    const std::optional<Json> arguments =
        bracketed ? take_bracketed_arguments() : take_tagged_arguments(text_, syntax_.tags, tools_, name, lenient_);
    if (!arguments) return false;
    if (fenced) reader_.take(kFence);
    const bool closed = reader_.take(syntax_.tags.function_close);
    if (!bracketed && !closed && arguments->empty() && !is_whole_without_arguments(name)) return false;
    return add(name, arguments);
  }

  std::optional<Json> take_bracketed_arguments() {
    if (reader_.take("{")) return reader_.take_object("}");
    reader_.take("(");
    if (!reader_.take("{")) return reader_.take_object(")");
    std::optional<Json> arguments = reader_.take_object("}");
    return reader_.take_close(")") ? std::move(arguments) : std::nullopt;
  }

  // A name alone may be any word, or a call that breaks off.
  bool is_whole_without_arguments(std::string_view name) const {
    if (!has_tool(tools_, name)) return false;
    if (trim_left(text_).empty()) return lenient_ && !has_parameters(tools_, name);
    return at_call_boundary(text_, syntax_.tags) || reader_.next_is(kBracedCalls.close) ||
           reader_.next_is(deepseek_markers::kCallEnd) || reader_.next_is(kimi_markers::kCallEnd);
  }

  std::string_view& text_;
  LiteralReader reader_;
  const CallSyntax& syntax_;
  const Json& tools_;
  bool lenient_;
  std::vector<ToolCall> calls_;
};

}  // namespace

std::vector<ToolCall> read_calls(std::string_view& text, const CallSyntax& syntax, const Json& tools, bool lenient) {
  return CallReader(text, syntax, tools, lenient).read();
}

}  // namespace nibble
