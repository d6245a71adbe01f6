#include "text/templates/typescript_tools.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "text/templates/jinja.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

const Json kNull;

// As Python's str().
std::string plain(const Json& value) { return value.is_string() ? value.get<std::string>() : python_repr(value); }

// Which keyword decides a schema's type.
enum class Shape : uint8_t { anything, nothing, reference, choice, values, types, object, array, scalar, unknown };

Shape shape_of(const Json& schema) {
  if (schema == true || schema == Json::object()) return Shape::anything;
  if (schema == false) return Shape::nothing;
  if (member(schema, "$ref").is_string()) return Shape::reference;
  if (member(schema, "anyOf").is_array()) return Shape::choice;
  if (member(schema, "enum").is_array()) return Shape::values;
  const Json& type = member(schema, "type");
  if (type.is_array()) return Shape::types;
  if (type == "object") return Shape::object;
  if (type == "array") return Shape::array;
  return type.is_string() ? Shape::scalar : Shape::unknown;
}

// The keywords that are shown in a comment, in their order.
std::vector<const char*> shown_bounds(const Json& schema) {
  const Shape shape = shape_of(schema);
  if (shape == Shape::array) return {"maxItems", "minItems"};
  if (shape != Shape::scalar) return {};
  if (schema["type"] == "string") return {"maxLength", "minLength", "pattern"};
  if (schema["type"] == "number" || schema["type"] == "integer") return {"maximum", "minimum"};
  return {};
}

// Writes the declarations of one function.
class Declaration {
 public:
  // `room` bounds the text, which indentation can make far longer than the schema.
  explicit Declaration(size_t room) : room_(room) {}

  // Empty if it cannot be written.
  std::string write(const Json& function) {
    const Json& parameters = member(function, "parameters");
    std::string argument = text_from([&] { write_object(parameters, 0); });
    if (refers_to_root_) {
      argument = "parameters";
      add("interface parameters ");
      write_object(parameters, 0, /*with_others=*/false);
      add("\n");
    }
    for (const auto& [name, schema] : std::vector(definitions_)) {
      write_description(*schema, 0);
      add("interface " + name + " ");
      write_type(*schema, 0);
      add("\n");
    }
    write_description(function, 0);
    add("type " + plain(member(function, "name")) + " = (_: " + argument + ") => any;\n");
    return failed_ ? "" : std::move(text_);
  }

 private:
  void add(std::string_view text) {
    failed_ = failed_ || text.size() > room_;
    if (failed_) return;
    room_ -= text.size();
    text_ += text;
  }

  void add_at(int depth, std::string_view text) {
    add(std::string(static_cast<size_t>(depth) * 2, ' '));
    add(text);
  }

  template <class Write>
  std::string text_from(const Write& write) {
    std::string before = std::exchange(text_, {});
    write();
    return std::exchange(text_, std::move(before));
  }

  void write_description(const Json& schema, int depth) {
    const Json& description = member(schema, "description");
    if (!description.is_string() || description.get_ref<const std::string&>().empty()) return;
    const std::string_view text = description.get_ref<const std::string&>();
    for (size_t start = 0, end = 0; start <= text.size() && !failed_; start = end + 1) {
      end = std::min(text.find('\n', start), text.size());
      if (end > start) add_at(depth, "// ");
      add(text.substr(start, end - start));
      add("\n");
    }
  }

  void write_comments(const Json& schema, int depth) {
    write_description(schema, depth);
    std::string bounds;
    for (const char* key : shown_bounds(schema)) {
      if (schema.contains(key)) {
        bounds.append(bounds.empty() ? "" : ", ").append(key).append(": ") += plain(schema[key]);
      }
    }
    if (!bounds.empty()) add_at(depth, "// " + bounds + "\n");
  }

  template <class Write>
  void write_union(const Json& options, const Write& write) {
    for (const Json& option : options) {
      if (&option != &options.front()) add(" | ");
      write(option);
    }
  }

  void write_type(const Json& schema, int depth) {
    switch (shape_of(schema)) {
      case Shape::anything: return add("any");
      case Shape::nothing: return add("null");
      case Shape::reference: return write_reference(schema["$ref"].get<std::string>());
      case Shape::choice: return write_union(schema["anyOf"], [&](const Json& one) { write_type(one, depth); });
      case Shape::values:
        return write_union(schema["enum"],
                           [&](const Json& one) { add(one.is_string() ? '"' + plain(one) + '"' : plain(one)); });
      case Shape::types: return write_union(schema["type"], [&](const Json& one) { write_type_name(plain(one)); });
      case Shape::object: return write_object(schema, depth);
      case Shape::array: return write_array(member(schema, "items"), depth);
      case Shape::scalar: return write_type_name(plain(schema["type"]));
      case Shape::unknown: failed_ = true;
    }
  }

  void write_type_name(const std::string& type) {
    static const std::map<std::string_view, std::string_view> kNames = {
        {"integer", "number"}, {"object", "{}"}, {"array", "Array<any>"}};
    add(kNames.contains(type) ? kNames.at(type) : type);
  }

  void write_reference(const std::string& path) {
    const std::string name = path.substr(path.rfind('/') + 1);
    refers_to_root_ = refers_to_root_ || path == "#";
    if (path != "#" && !(path.starts_with("#/$defs/") && places_.contains(name))) failed_ = true;
    add(path == "#" ? "parameters" : name);
  }

  void write_array(const Json& items, int depth) {
    if (items.empty() || items == false) return add("Array<any>");
    const std::string comments = text_from([&] { write_comments(items, depth + 1); });
    add("Array<");
    if (comments.empty()) {
      write_type(items, depth);
    } else {
      add("\n" + comments);
      add_at(depth + 1, "");
      write_type(items, depth + 1);
      add("\n");
      add_at(depth, "");
    }
    add(">");
  }

  void note_definitions(const Json& definitions) {
    for (const auto& [name, schema] : definitions.items()) {
      const auto [place, is_new] = places_.emplace(name, definitions_.size());
      if (is_new) definitions_.emplace_back(name, nullptr);
      definitions_[place->second].second = &schema;
    }
  }

  // The required fields come first, and each kind is sorted by name.
  void write_object(const Json& schema, int depth, bool with_others = true) {
    note_definitions(member(schema, "$defs"));
    const std::set<Json> required(member(schema, "required").begin(), member(schema, "required").end());
    std::map<std::pair<bool, std::string>, const Json*> fields;
    for (const auto& [name, field] : member(schema, "properties").items()) {
      fields[{!required.contains(Json(name)), name}] = &field;
    }
    const Json& others = with_others ? member(schema, "additionalProperties") : kNull;
    if (fields.empty() && others.is_null()) return add("{}");

    std::string_view joint = "{\n";
    for (const auto& [key, field] : fields) {
      add(std::exchange(joint, ",\n"));
      write_comments(*field, depth + 1);
      if (const Json& value = member(*field, "default"); !value.is_null()) {
        const bool as_python = value.is_number() || value.is_boolean();
        add_at(depth + 1, "// Default: " + (as_python ? python_repr(value) : python_dumps(value)) + "\n");
      }
      add_at(depth + 1, key.second + (key.first ? "?: " : ": "));
      write_type(*field, depth + 1);
    }
    if (!others.is_null()) {
      add(joint);
      add_at(depth + 1, "[k: string]: ");
      others == false ? add("never") : write_type(others, depth + 1);
    }
    add("\n");
    add_at(depth, "}");
  }

  size_t room_;
  std::string text_;
  std::vector<std::pair<std::string, const Json*>> definitions_;
  std::map<std::string, size_t> places_;  // in definitions_
  bool refers_to_root_ = false;
  bool failed_ = false;
};

}  // namespace

std::string typescript_tools(const Json& tools) {
  std::string functions;
  for (const Json& tool : tools) {
    const std::string text = Declaration(kMaxRenderedBytes - functions.size()).write(member(tool, "function"));
    if (text.empty()) return "";
    functions += text;
  }
  return functions.empty() ? "" : "# Tools\n\n## functions\nnamespace functions {\n" + functions + "}\n";
}

}  // namespace nibble
