#include "text/reply/call_syntax.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/reply/literal_reader.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

using Calls = std::vector<ToolCall>;

const Json& member(const Json& object, const std::string& key) {
  static const Json kNull;
  return object.contains(key) ? object[key] : kNull;
}

const Json* find_function(const Json& tools, std::string_view name) {
  for (const Json& tool : tools) {
    const Json& function = member(tool, "function");
    if (member(function, "name") == name) return &function;
  }
  return nullptr;
}

void collect_types(const Json& schema, const Json& root, int depth, std::vector<std::string>& types) {
  constexpr int kMaxDepth = 4;
  constexpr size_t kMaxTypes = 64;
  if (depth > kMaxDepth || types.size() > kMaxTypes) return;
  for (const Json& type : member(schema, "type")) types.push_back(type.is_string() ? type.get<std::string>() : "");
  for (const Json& option : member(schema, "enum")) types.emplace_back(option.type_name());
  if (schema.contains("const")) types.emplace_back(schema["const"].type_name());
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& option : member(schema, key)) collect_types(option, root, depth + 1, types);
  }
  if (const Json& reference = member(schema, "$ref"); reference.is_string()) {
    const std::string path = reference;
    types.emplace_back();  // counts toward kMaxTypes, as references may form cycles
    for (const char* key : {"$defs", "definitions"}) {
      collect_types(member(member(root, key), path.substr(path.rfind('/') + 1)), root, depth + 1, types);
    }
  }
}

// A string is written raw and anything else as a literal, so "12" is a number only if the schema takes one.
Json typed_value(std::string_view raw, const Json& tools, std::string_view name, const std::string& key) {
  std::vector<std::string> types;
  if (const Json* function = find_function(tools, name)) {
    const Json& parameters = member(*function, "parameters");
    collect_types(member(member(parameters, "properties"), key), parameters, 0, types);
  }
  const auto takes = [&](std::string_view type) { return std::ranges::find(types, type) != types.end(); };
  std::optional<Json> value = read_literal(raw);
  if (!value || value->is_string()) return raw;
  const bool fits = takes(value->type_name()) || (value->is_number_integer() && takes("integer"));
  return fits || !takes("string") ? std::move(*value) : Json(raw);
}

bool add_call(std::string_view name, const std::optional<Json>& arguments, Calls& calls) {
  if (name.empty() || !arguments || !arguments->is_object()) return false;
  calls.push_back({std::string(name), python_dumps(*arguments)});
  return true;
}

// Takes one object with a name and arguments, or a list of them.
bool add_json_calls(const std::optional<Json>& value, Calls& calls) {
  if (!value) return false;
  if (value->is_array()) {
    return !value->empty() && std::ranges::all_of(*value, [&](const Json& one) {
      return add_json_calls(std::optional<Json>(std::in_place, one), calls);
    });
  }
  const Json& name = member(*value, "name");
  const Json& given = member(*value, value->contains("arguments") ? "arguments" : "parameters");
  if (!name.is_string() || (given.is_null() && value->size() > 2)) return false;
  std::optional<Json> arguments(std::in_place, given.is_null() ? Json::object() : given);
  if (given.is_string()) arguments = read_literal(given.get_ref<const std::string&>());
  return add_call(name.get_ref<const std::string&>(), arguments, calls);
}

Calls read_tagged_json(std::string_view& text, const Json& /*tools*/) {
  Calls calls;
  return add_json_calls(LiteralReader(text).take_value(), calls) ? calls : Calls();
}

// A raw value ends at the first `close` that one of `followers` or the end of the text follows.
std::optional<std::string_view> take_raw(std::string_view& text, std::string_view close,
                                         std::initializer_list<std::string_view> followers) {
  const char* const start = text.data();
  LiteralReader reader(text);
  while (reader.take_until(close)) {
    if (trim_left(text).empty() || std::ranges::any_of(followers, [&](auto next) { return reader.next_is(next); })) {
      return std::string_view(start, text.data() - close.size());
    }
  }
  return std::nullopt;
}

Calls read_key_values(std::string_view& text, const Json& tools) {
  LiteralReader reader(text);
  const std::string_view name = reader.take_name();
  // With no arguments, a name that is cut short looks whole.
  if (trim_left(text).empty() && !has_tool(tools, name)) return {};
  Json arguments = Json::object();
  while (reader.take("<arg_key>")) {
    const auto key = reader.take_until("</arg_key>");
    if (!key || !reader.take("<arg_value>")) return {};
    const auto raw = take_raw(text, "</arg_value>", {"<arg_key>", "</tool_call>"});
    if (!raw) return {};
    const std::string trimmed(trim(*key));
    arguments[trimmed] = typed_value(*raw, tools, name, trimmed);
  }
  Calls calls;
  add_call(name, std::optional<Json>(std::in_place, std::move(arguments)), calls);
  return calls;
}

Calls read_parameters(std::string_view& text, const Json& tools) {
  LiteralReader reader(text);
  Calls calls;
  while (reader.take("<function=")) {
    const std::string_view name = trim(reader.take_until(">").value_or(""));
    Json arguments = Json::object();
    while (reader.take("<parameter=")) {
      const std::string key(trim(reader.take_until(">").value_or("")));
      auto raw = take_raw(text, "</parameter>", {"<parameter=", "</function>"});
      if (!raw) return {};
      // The value stands on lines of its own.
      if (raw->starts_with('\n')) raw->remove_prefix(1);
      if (raw->ends_with('\n')) raw->remove_suffix(1);
      arguments[key] = typed_value(*raw, tools, name, key);
    }
    if (!reader.take("</function>") ||
        !add_call(name, std::optional<Json>(std::in_place, std::move(arguments)), calls)) {
      return {};
    }
  }
  return calls;
}

Calls read_braced(std::string_view& text, const Json& /*tools*/) {
  LiteralReader reader(text);
  Calls calls;
  if (!reader.take("call:")) return {};
  const std::string_view name = reader.take_name();
  add_call(name, reader.take_value(), calls);
  return calls;
}

bool add_python_call(LiteralReader& reader, Calls& calls) {
  const std::string_view name = reader.take_name();
  if (!reader.take("(")) return false;
  Json arguments = Json::object();
  while (!reader.take(")")) {
    const std::string key(reader.take_name());
    if (key.empty() || !reader.take("=")) return false;
    std::optional<Json> value = reader.take_value();
    if (!value || (!reader.take(",") && !reader.next_is(")"))) return false;
    arguments[key] = std::move(*value);
  }
  return add_call(name, std::optional<Json>(std::in_place, std::move(arguments)), calls);
}

Calls read_bare(std::string_view& text, const Json& /*tools*/) {
  LiteralReader reader(text);
  Calls calls;
  const bool listed = reader.take("[");
  do {
    if (listed && reader.next_is("]")) break;
    if (!(reader.next_is("{") ? add_json_calls(reader.take_value(), calls) : add_python_call(reader, calls))) return {};
  } while (((reader.take(",") || reader.take(";")) && !trim_left(text).empty()) || reader.next_is("{"));
  return !listed || reader.take("]") ? calls : Calls();
}

Calls read_prefixed(std::string_view& text, const Json& tools) {
  LiteralReader reader(text);
  if (reader.next_is("[") || reader.next_is("{")) return read_tagged_json(text, tools);
  const std::string_view name = reader.take_name();
  if (reader.take("[CALL_ID]")) reader.take_name();
  reader.take("[ARGS]");
  Calls calls;
  add_call(name, reader.take_value(), calls);
  return calls;
}

Calls read_separated(std::string_view& text, const Json& /*tools*/) {
  LiteralReader reader(text);
  Calls calls;
  while (reader.take("<｜tool▁call▁begin｜>")) {
    const std::string_view name = reader.take_name();
    if (!reader.take("<｜tool▁sep｜>") || !add_call(name, reader.take_value(), calls) ||
        !reader.take("<｜tool▁call▁end｜>")) {
      return {};
    }
  }
  return calls;
}

}  // namespace

constinit const CallSyntax kHermesCalls{.opens = {"<tool_call>"}, .close = "</tool_call>", .read = read_tagged_json};

constinit const CallSyntax kKeyValueCalls{.opens = {"<tool_call>"},
                                          .close = "</tool_call>",
                                          .inner_markers = {"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"},
                                          .read = read_key_values};

constinit const CallSyntax kParameterCalls{.opens = {"<tool_call>"}, .close = "</tool_call>", .read = read_parameters};

constinit const CallSyntax kBracedCalls{.opens = {"<|tool_call>"},
                                        .close = "<tool_call|>",
                                        .inner_markers = {LiteralReader::kQuoteToken},
                                        .read = read_braced};

constinit const CallSyntax kBareCalls{
    .opens = {"<|python_start|>", "<|python_tag|>"}, .close = "<|python_end|>", .may_be_bare = true, .read = read_bare};

constinit const CallSyntax kPrefixedCalls{
    .opens = {"[TOOL_CALLS]"}, .inner_markers = {"[CALL_ID]", "[ARGS]"}, .short_ids = true, .read = read_prefixed};

constinit const CallSyntax kSeparatedCalls{
    .opens = {"<｜tool▁calls▁begin｜>"},
    .close = "<｜tool▁calls▁end｜>",
    .inner_markers = {"<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"},
    .read = read_separated};

bool has_tool(const Json& tools, std::string_view name) { return find_function(tools, name) != nullptr; }

}  // namespace nibble
