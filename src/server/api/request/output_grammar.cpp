#include "server/api/request/output_grammar.h"

#include <algorithm>

#include "server/api/request/openai_request.h"

namespace nibble {
namespace {

constexpr size_t kMaxChoiceTexts = 16384;

struct FieldNames {
  const char* json;
  const char* regex;
  const char* choice;
  const char* grammar;
};

constexpr FieldNames kStructuredNames{"json", "regex", "choice", "grammar"};
constexpr FieldNames kGuidedNames{"guided_json", "guided_regex", "guided_choice", "guided_grammar"};

// A schema may also come as JSON text.
Json read_document(const Fields& fields, const char* name) {
  const Json& value = fields.get(name);
  return value.is_string() ? parse_body(value.get_ref<const std::string&>(), name) : value;
}

Grammar any_object(std::string_view whitespace) { return json_grammar({{"type", "object"}}, whitespace); }

std::optional<Grammar> read_response_format(const Fields& fields, std::string_view whitespace) {
  if (!fields.has("response_format")) return std::nullopt;
  const Fields format = fields.inner("response_format");
  const std::optional<std::string> type = format.text("type");
  if (type == "text") return std::nullopt;
  if (type == "json_object") return any_object(whitespace);
  if (type == "structural_tag") return structural_tag_grammar(fields.get("response_format"));
  if (type != "json_schema") {
    refuse("response_format.type", "'response_format.type' must be text, json_object, json_schema or structural_tag");
  }
  const Fields wrapper = format.inner("json_schema");
  if (!wrapper.has("schema")) wrapper.refuse_value("schema", "a JSON schema");
  return json_grammar(read_document(wrapper, "schema"), whitespace);
}

std::string read_whitespace(const Fields& fields, const Fields& outputs) {
  if (outputs.flag("disable_any_whitespace", false)) return "";
  if (const auto pattern = outputs.text("whitespace_pattern")) return *pattern;
  return fields.text("guided_whitespace_pattern").value_or(std::string(kUsualWhitespace));
}

void read_constraints(const Fields& fields, const FieldNames& names, std::string_view whitespace,
                      std::vector<Grammar>& grammars) {
  // Front ends send the older fields blank when they are not in use.
  const auto has = [&](const char* name) {
    return &names == &kGuidedNames && !fields.get(name).is_object() ? is_given(fields, name) : fields.has(name);
  };
  if (has(names.json)) grammars.push_back(json_grammar(read_document(fields, names.json), whitespace));
  if (has(names.regex)) grammars.push_back(regex_grammar(*fields.text(names.regex)));
  if (has(names.choice)) {
    grammars.push_back(choice_grammar(fields.texts(names.choice, kMaxChoiceTexts, kMaxGrammarBytes)));
  }
  if (has(names.grammar)) grammars.push_back(written_grammar(*fields.text(names.grammar)));
  if (has("structural_tag")) grammars.push_back(structural_tag_grammar(read_document(fields, "structural_tag")));
}

}  // namespace

std::optional<Grammar> read_output_grammar(const Fields& fields) {
  const Fields outputs = fields.inner("structured_outputs");
  if (outputs.flag("disable_additional_properties", false)) {
    refuse("structured_outputs",
           "'disable_additional_properties' is not supported; set additionalProperties in the schema");
  }
  const std::string whitespace = read_whitespace(fields, outputs);
  std::vector<Grammar> grammars;
  if (std::optional<Grammar> grammar = read_response_format(fields, whitespace)) {
    grammars.push_back(std::move(*grammar));
  }
  if (outputs.flag("json_object", false)) grammars.push_back(any_object(whitespace));
  read_constraints(outputs, kStructuredNames, whitespace, grammars);
  read_constraints(fields, kGuidedNames, whitespace, grammars);

  // A client that suits many servers says the same thing in several ways, or asks for JSON beside its schema.
  const Grammar object = any_object(whitespace);
  const bool has_schema = is_given(fields, kGuidedNames.json) || is_given(outputs, kStructuredNames.json);
  if (has_schema && std::ranges::count(grammars, object) < std::ssize(grammars)) std::erase(grammars, object);
  grammars.erase(std::ranges::unique(grammars).begin(), grammars.end());
  if (grammars.size() > 1 || (grammars.empty() && !fields.get("structured_outputs").empty())) {
    refuse("structured_outputs",
           "give just one of 'response_format'; json, json_object, regex, choice, grammar and structural_tag in "
           "'structured_outputs'; and guided_json, guided_regex, guided_choice and guided_grammar");
  }
  return grammars.empty() ? std::nullopt : std::optional(std::move(grammars[0]));
}

}  // namespace nibble
