#include "text/grammar/argument_rules.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/error.h"
#include "text/grammar/grammar.h"
#include "text/grammar/json_schema.h"

namespace nibble {
namespace {

// llguidance has these only inside JSON. They leave out the rarest forms, such as leap seconds.
std::string format_pattern(const Json& format) {
  std::string date = R"(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
                     R"(|\d\d(0[48]|[2468][048]|[13579][26])-02-29)";
  std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  if (format == "date") return date;
  if (format == "time") return time;
  if (format == "date-time") return fmt::format("({})T{}", date, time);
  if (format == "uuid") return "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";
  if (format == "email") return R"([a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*)";
  return "";
}

bool names_type(const Json& schema, std::string_view name) {
  const Json& types = schema["type"];
  return std::find(types.begin(), types.end(), name) != types.end();
}

// Writes the values of one tool's arguments.
class ValueWriter {
 public:
  ValueWriter(const Json& root, const PairSyntax& syntax, LarkRules& rules)
      : root_(root), syntax_(syntax), rules_(rules), end_(syntax.quote.empty() ? syntax.after_value : syntax.quote) {}

  // With what closes it. The schema is taken apart into its strings, which are raw, and the rest.
  std::string value(const Json& given, int depth = 0) {
    constexpr int kMaxDepth = 16;
    constexpr int kMaxSchemas = 65536;
    if (depth > kMaxDepth || ++schemas_ > kMaxSchemas) fail("its choices between schemas are too many or too deep");
    const Json& schema = given == true ? kAnything : given;
    if (end_.empty() || !schema.is_object() || (schema.contains("type") && !names_type(schema, "string"))) {
      return json(schema);
    }
    if (schema.contains("$ref")) {
      const Json& target = follow_references(schema, root_);
      if (target.contains("$ref")) fail("{} leads to no schema", printable(schema["$ref"].dump(), 100));
      return value(merged(schema, "$ref", target), depth + 1);
    }
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      if (!schema.contains(key)) continue;
      if (schema[key].empty() || (key == std::string_view("allOf") && schema[key].size() > 1)) {
        fail("an argument with such an '{}' must have a 'type' other than string", key);
      }
      Alternatives options;
      for (const Json& option : schema[key]) {
        const bool impossible =
            option == false || (option.contains("allOf") && option["allOf"] == Json::array({false}));
        if (!impossible) options.push_back(value(merged(schema, key, option), depth + 1));
      }
      return rules_.rule(one_of(options));
    }
    return schema.contains("const") || schema.contains("enum") ? constants(schema) : typed(schema);
  }

 private:
  inline static const Json kAnything = Json::object();

  // `schema` with `part` in place of its `key`.
  static Json merged(Json schema, const char* key, const Json& part) {
    if (!part.is_object() && part != true) return part;
    schema.erase(key);
    if (part.is_object()) schema.update(part);
    return schema;
  }

  std::string constants(const Json& schema) {
    Alternatives strings;
    Json others = Json::array();
    for (const Json& option : schema.contains("const") ? Json::array({schema["const"]}) : schema["enum"]) {
      if (option.is_string()) {
        strings.push_back(lark_string(option.get_ref<const std::string&>()));
      } else {
        others.push_back(option);
      }
    }
    if (strings.empty()) return json(schema);
    return others.empty() ? raw(one_of(strings)) : one_of({raw(one_of(strings)), json({{"enum", others}})});
  }

  std::string typed(Json schema) {
    if (schema.contains("type")) {
      if (schema["type"].size() == 1) return string(schema);
      schema["type"].erase(std::find(schema["type"].begin(), schema["type"].end(), "string"));
    } else if (schema.contains("properties") || schema.contains("items")) {
      return json(schema);
    }
    return one_of({string(schema), json(schema)});
  }

  std::string string(const Json& schema) {
    for (const char* key : {"not", "if"}) {
      if (schema.contains(key)) fail("'{}' is not supported", key);
    }
    std::string conditions;
    if (schema.contains("minLength") || schema.contains("maxLength")) {
      const std::string most = schema.contains("maxLength") ? schema["maxLength"].dump() : "";
      conditions += " & " + lark_regex(fmt::format("(?s:.{{{},{}}})", schema.value("minLength", Json(0)).dump(), most));
    }
    if (const Json given = schema.value("pattern", Json()); given.is_string()) {
      const auto& pattern = given.get_ref<const std::string&>();
      conditions += fmt::format(" & ({} {} {})", pattern.starts_with('^') ? "" : kAnyText, lark_regex(pattern),
                                pattern.ends_with('$') ? "" : kAnyText);
    }
    if (const std::string pattern = format_pattern(schema.value("format", Json())); !pattern.empty()) {
      conditions += " & " + lark_regex(pattern);
    }
    if (!conditions.empty()) return raw(fmt::format("(~({0} {1} {0}){2})", kAnyText, lark_string(end_), conditions));
    return fmt::format("{} {}", lark_string(syntax_.quote), rules_.text_until(end_));
  }

  std::string raw(std::string_view text) {
    const std::string padding = lark_string(syntax_.padding);
    return fmt::format("{} {}", lark_string(syntax_.quote),
                       rules_.terminal(fmt::format("{0} {1} {0} {2}", padding, text, lark_string(end_))));
  }

  std::string json(const Json& schema) {
    const std::string value = rules_.rule(lark_json(self_contained(schema, root_)));
    return syntax_.after_value.empty() ? value : fmt::format("S? {} S? {}", value, lark_string(syntax_.after_value));
  }

  const Json& root_;
  const PairSyntax& syntax_;
  LarkRules& rules_;
  std::string_view end_;  // of a raw string
  int schemas_ = 0;
};

}  // namespace

std::string one_of(const Alternatives& alternatives) {
  std::string text;
  for (const std::string& one : alternatives) {
    text.append(text.empty() ? "" : " | ").append(one);
    check_grammar_size(text.size());
  }
  return "(" + text + ")";
}

std::string LarkRules::text_until(std::string_view marker) {
  return lazy(fmt::format("{} {}", kAnyText, lark_string(marker)));
}

std::string LarkRules::define(std::string_view prefix, std::string_view attributes, std::string_view body) {
  const auto [entry, fresh] =
      names_.try_emplace(fmt::format("{}{}", prefix, body), fmt::format("{}{}", prefix, names_.size()));
  if (fresh) text_ += fmt::format("{}{}: {}\n", entry->second, attributes, body);
  check_grammar_size(text_.size());
  return entry->second;
}

std::string pair_rules(Json parameters, const PairSyntax& syntax, LarkRules& rules) {
  simplify_schema(parameters);
  check_grammar_size(parameters.dump().size());
  const Json& schema = follow_references(parameters, parameters);
  for (const char* key : {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "minProperties",
                          "maxProperties", "propertyNames", "dependentRequired", "dependentSchemas", "dependencies"}) {
    if (schema.contains(key)) fail("this model writes no JSON object, so its 'parameters' cannot have '{}'", key);
  }
  Json properties = schema.contains("properties") ? schema["properties"] : Json::object();
  const Json required = schema.contains("required") ? schema["required"] : Json::array();
  if (!properties.is_object() || !required.is_array()) fail("'properties' must be an object, and 'required' a list");
  for (const Json& name : required) {
    if (name.is_string()) properties.emplace(name.get<std::string>(), true);
  }

  // From the last property back: what may stand from there on, as the first pair and after another.
  ValueWriter values(parameters, syntax, rules);
  std::string first = lark_string("");
  std::string later = first;
  for (const auto& [name, property] : std::views::reverse(properties.get_ref<const Json::object_t&>())) {
    const bool optional = std::find(required.begin(), required.end(), name) == required.end();
    const std::string pair = rules.rule(fmt::format("{} {} {} {}", lark_string(syntax.before_key), lark_string(name),
                                                    syntax.after_key, values.value(property)));
    first = rules.rule(fmt::format("{} {}{}", pair, later, optional ? " | " + first : ""));
    later = rules.rule(fmt::format("({} {}){} {}", syntax.joint, pair, optional ? "?" : "", later));
  }
  return first;
}

std::string free_pair_rules(const PairSyntax& syntax, LarkRules& rules) {
  const Json anything = true;
  const std::string pair =
      rules.rule(fmt::format(R"({} /[^\s<>=:,(){{}}"]+/ {} {})", lark_string(syntax.before_key), syntax.after_key,
                             ValueWriter(anything, syntax, rules).value(anything)));
  return rules.rule(fmt::format("({0} ({1} {0})*)?", pair, syntax.joint));
}

}  // namespace nibble
