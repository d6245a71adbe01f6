#include "text/grammar/json_schema.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "base/strings.h"
#include "text/grammar/grammar.h"

namespace nibble {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_one_of(std::string_view word, Words words) { return std::ranges::count(words, word) != 0; }

bool has_any(const Json& schema, Words keys) {
  return std::ranges::any_of(keys, [&](std::string_view key) { return schema.contains(key); });
}

bool is_annotation(std::string_view key) {
  return is_one_of(key, {"title", "description", "$comment", "default", "examples", "deprecated"});
}

// Whether it has no keywords but annotations and these.
bool says_only(const Json& schema, Words keys) {
  if (!schema.is_object()) return schema == true;
  return std::ranges::all_of(schema.get_ref<const Json::object_t&>(), [&](const auto& member) {
    return is_annotation(member.first) || is_one_of(member.first, keys);
  });
}

bool allows_all(const Json& schema) { return says_only(schema, {}); }

void add_condition(Json& schema, Json condition) {
  Json& conditions = schema["allOf"];
  if (!conditions.is_null() && !conditions.is_array()) fail("a schema's 'allOf' must be a list");
  conditions.push_back(std::move(condition));
}

std::string escape_regex(std::string_view text) {
  std::string escaped;
  for (const char c : text) escaped.append(contains(R"(\.+*?()|[]{}^$)", {&c, 1}) ? "\\" : "") += c;
  return escaped;
}

// The pattern that a schema of strings amounts to, if there is one.
std::optional<std::string> as_pattern(const Json& names) {
  if (says_only(names, {"type", "pattern", "format"}) && member(names, "pattern").is_string()) return names["pattern"];
  if (says_only(names, {"type", "minLength", "maxLength"})) {
    const Json& least = member(names, "minLength");
    const Json& most = member(names, "maxLength");
    return fmt::format("^(?s:.{{{},{}}})$", least.is_null() ? "0" : least.dump(), most.is_null() ? "" : most.dump());
  }
  if (!says_only(names, {"type", "enum"}) && !says_only(names, {"type", "const"})) return std::nullopt;
  std::string options;
  for (const Json& name : member(names, names.contains("enum") ? "enum" : "const")) {
    if (name.is_string()) options += "|" + escape_regex(name.get_ref<const std::string&>());
  }
  return options.empty() ? std::nullopt : std::optional(fmt::format("^(?:{})$", options.substr(1)));
}

class Simplifier {
 public:
  explicit Simplifier(const Json& root) : root_(root) {}

  void walk(Json& node, bool keys_are_names = false) {
    if (!node.is_structured()) return;
    if (node.is_object() && !keys_are_names) {
      // The compiler's time goes with the square of this, in a loop that cannot be stopped.
      if (member(node, "required").size() > kMaxKeysInObject) {
        fail("a schema's 'required' has more than {} names", kMaxKeysInObject);
      }
      drop_hints(node);
      drop_idle_keywords(node);
      restate_names(node);
      restate_others(node);
    }
    for (const auto& child : node.items()) {
      if (!keys_are_names && is_one_of(child.key(), {"const", "enum", "default", "examples"})) continue;
      const bool lists_names = is_one_of(child.key(), {"properties", "patternProperties", "$defs", "definitions"});
      walk(child.value(), !keys_are_names && lists_names);
    }
  }

 private:
  static void drop_hints(Json& schema) {
    // Prose would count against the limits on a grammar's size and cost.
    for (const char* key : {"title", "description", "$comment"}) {
      if (member(schema, key).is_string()) schema.erase(key);
    }
    for (const char* key : {"deprecated", "contentSchema", "$vocabulary"}) schema.erase(key);
    const Json& format = member(schema, "format");
    if (format.is_string() &&
        !is_one_of(format.get_ref<const std::string&>(),
                   {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"})) {
      schema.erase("format");
    }
    // Zod looks ahead to forbid a dot at the start and two in a row, which the format does as well.
    constexpr std::string_view kNoStrayDots = R"(^(?!\.)(?!.*\.\.))";
    if (member(schema, "format") == "email" && member(schema, "pattern").is_string()) {
      auto& pattern = schema["pattern"].get_ref<std::string&>();
      if (pattern.starts_with(kNoStrayDots)) pattern.replace(0, kNoStrayDots.size(), "^");
    }
  }

  static void drop_idle_keywords(Json& schema) {
    const auto drop_if = [&](bool idle, Words keys) {
      for (const std::string_view key : idle ? keys : Words()) schema.erase(std::string(key));
    };
    const auto is_idle = [&](const char* key) { return !schema.contains(key) || allows_all(schema[key]); };
    const Json& most_items = member(schema, "maxItems");
    drop_if(member(schema, "uniqueItems") == false || most_items == 0 || most_items == 1, {"uniqueItems"});
    drop_if(member(schema, "not") == false, {"not"});
    drop_if(!schema.contains("if") || (is_idle("then") && is_idle("else")), {"if", "then", "else"});
    drop_if(!schema.contains("contains") || (member(schema, "minContains") == 0 && !schema.contains("maxContains")),
            {"contains", "minContains", "maxContains"});
    drop_if(is_idle("unevaluatedProperties") || schema.contains("additionalProperties"), {"unevaluatedProperties"});
    drop_if(is_idle("unevaluatedItems") || member(schema, "items").is_object(), {"unevaluatedItems"});
    for (const char* key : {"dependentRequired", "dependentSchemas", "dependencies"}) {
      const Json& rules = member(schema, key);
      const auto is_met = [](const Json& rule) { return rule.is_array() ? rule.empty() : allows_all(rule); };
      drop_if(rules.is_object() && std::all_of(rules.begin(), rules.end(), is_met), {key});
    }
  }

  // Names are strings anyway, which is all that Zod says of most records.
  void restate_names(Json& schema) {
    if (!schema.contains("propertyNames")) return;
    const Json& given = schema["propertyNames"];
    const Json& names = says_only(given, {"$ref"}) ? follow_references(given, root_) : given;
    if (names.contains("type") && names["type"] != "string") return;
    if (!says_only(names, {"type", "format"})) {
      const std::optional<std::string> pattern = as_pattern(names);
      if (!pattern) return;
      check_grammar_size(added_bytes_ += pattern->size());
      add_condition(schema, {{"patternProperties", {{*pattern, true}}}, {"additionalProperties", false}});
    } else if (names.contains("format")) {
      return;
    }
    schema.erase("propertyNames");
  }

  static void restate_others(Json& schema) {
    if (allows_all(member(schema, "not"))) {
      schema.erase("not");
      add_condition(schema, false);
    }
    // With nothing else to evaluate them, these are the plain keywords.
    if (has_any(schema, {"allOf", "anyOf", "oneOf", "$ref"})) return;
    for (const auto& [from, to] :
         {std::pair("unevaluatedProperties", "additionalProperties"), std::pair("unevaluatedItems", "items")}) {
      if (!schema.contains(from) || schema.contains(to)) continue;
      Json rest = std::move(schema[from]);
      schema.erase(from);
      schema[to] = std::move(rest);
    }
  }

  const Json& root_;
  size_t added_bytes_ = 0;
};

// Null for a reference of another kind than "#/a/b", or a broken one. llguidance resolves or reports those.
const Json* find_target(const Json& schema, const Json& root) {
  if (!member(schema, "$ref").is_string()) return nullptr;
  const auto& reference = schema["$ref"].get_ref<const std::string&>();
  try {
    return reference.starts_with('#') ? &root.at(Json::json_pointer(reference.substr(1))) : nullptr;
  } catch (const Json::exception&) {
    return nullptr;
  }
}

// Points each reference at $defs/N, where N is the place of its target in `targets`.
void number_references(Json& node, const Json& root, std::vector<const Json*>& targets) {
  if (!node.is_structured()) return;
  if (const Json* target = find_target(node, root)) {
    const auto found = std::ranges::find(targets, target);
    node["$ref"] = fmt::format("#/$defs/{}", found - targets.begin());
    if (found == targets.end()) targets.push_back(target);
  }
  for (Json& child : node) number_references(child, root, targets);
}

}  // namespace

void simplify_schema(Json& schema) { Simplifier(schema).walk(schema); }

const Json& follow_references(const Json& schema, const Json& root) {
  constexpr int kMaxReferences = 16;
  const Json* found = &schema;
  for (int i = 0; i < kMaxReferences; ++i) {
    const Json* target = find_target(*found, root);
    if (target == nullptr) break;
    found = target;
  }
  return *found;
}

Json self_contained(Json part, const Json& root) {
  std::vector<const Json*> targets;
  number_references(part, root, targets);
  Json copies = Json::object();
  size_t bytes = 0;
  for (size_t i = 0; i < targets.size(); ++i) {
    Json copy = *targets[i];
    if (copy.is_object()) copy.erase("$defs");
    check_grammar_size(bytes += copy.dump().size());
    number_references(copy, root, targets);
    copies[std::to_string(i)] = std::move(copy);
  }
  if (!copies.empty() && part.is_object()) part["$defs"] = std::move(copies);
  return part;
}

}  // namespace nibble
