#include "text/reply/calls/tool_schema.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "text/reply/calls/literal_reader.h"

namespace nibble {
namespace {

const Json kNull;

// Null if there is none.
const Json& find_function(const Json& tools, std::string_view name) {
  for (const Json& tool : tools) {
    const Json& function = member(tool, "function");
    if (member(function, "name") == name) return function;
  }
  return kNull;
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

const Json& properties(const Json& tools, std::string_view name) {
  return member(member(find_function(tools, name), "parameters"), "properties");
}

}  // namespace

std::vector<std::string_view> tool_names(const Json& tools) {
  std::vector<std::string_view> names;
  for (const Json& tool : tools) {
    const Json& name = member(member(tool, "function"), "name");
    if (name.is_string()) names.emplace_back(name.get_ref<const std::string&>());
  }
  return names;
}

bool has_tool(const Json& tools, std::string_view name) { return !find_function(tools, name).is_null(); }

bool has_strict_tool(const Json& tools) {
  return std::any_of(tools.begin(), tools.end(),
                     [](const Json& tool) { return member(member(tool, "function"), "strict") == true; });
}

std::string_view offered_name(const Json& tools, std::string_view name) {
  for (const std::string_view space : {"functions.", "functions/", "default_api.", "default_api:"}) {
    if (name.starts_with(space) && !has_tool(tools, name) && has_tool(tools, name.substr(space.size()))) {
      return name.substr(space.size());
    }
  }
  return name;
}

bool has_parameters(const Json& tools, std::string_view name) { return !properties(tools, name).empty(); }

bool has_parameter(const Json& tools, std::string_view name, const std::string& key) {
  return properties(tools, name).contains(key);
}

ParameterType::ParameterType(const Json& tools, std::string_view name, const std::string& key) {
  collect_types(member(properties(tools, name), key), member(find_function(tools, name), "parameters"), 0, types_);
}

// Where the schema takes no string, a literal of the wrong type is still nearer than its text.
bool ParameterType::allows(std::string_view type) const {
  return std::ranges::count(types_, type) > 0 || std::ranges::count(types_, "string") == 0;
}

Json ParameterType::read(std::string_view text) const {
  std::optional<Json> value = read_literal(text);
  if (!value || value->is_string()) return text;
  const bool fits = allows(value->type_name()) || (value->is_number_integer() && allows("integer"));
  return fits ? std::move(*value) : Json(text);
}

bool ParameterType::is_string(std::string_view beginning) const {
  constexpr size_t kEnoughBytes = 256;
  const std::string_view text = trim(beginning.substr(0, kEnoughBytes));
  if (text.empty()) return false;
  if (text.starts_with('{')) return !allows("object");
  if (text.starts_with('[') || text.starts_with('(')) return !allows("array");
  if (contains("-0123456789", text.substr(0, 1))) return !allows("number") && !allows("integer");
  return text.size() > std::string_view("false").size();
}

}  // namespace nibble
