#include "text/grammar/grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/gbnf.h"
#include "text/grammar/json_schema.h"

namespace nibble {
namespace {

std::string string_member(const Json& object, const char* key) {
  if (object.contains(key) && object[key].is_string()) return object[key];
  fail("each of a structural tag's 'structures' needs a string in '{}'", key);
}

}  // namespace

void check_grammar_size(size_t bytes) {
  if (bytes > kMaxGrammarBytes) fail("the schema or grammar is larger than {}", format_bytes(kMaxGrammarBytes));
}

std::string lark_string(std::string_view text) { return Json(text).dump(); }

std::string lark_json(const Json& given, std::string_view whitespace) {
  if (!given.is_object() && !given.is_boolean()) fail("a JSON schema must be an object, not {}", given.type_name());
  Json schema = given == true ? Json::object() : given;
  simplify_schema(schema);
  if (schema.is_object()) {
    // Most real schemas use oneOf where anyOf is meant.
    schema["x-guidance"] = {{"coerce_one_of", true}, {"whitespace_flexible", !whitespace.empty()}};
    if (!whitespace.empty()) schema["x-guidance"]["whitespace_pattern"] = whitespace;
  }
  return "%json " + schema.dump();
}

std::string lark_regex(std::string_view pattern) {
  // The whole output must match, so anchors add nothing.
  if (pattern.starts_with('^')) pattern.remove_prefix(1);
  std::string escaped;
  for (size_t i = 0; i < pattern.size(); ++i) {
    if (pattern[i] == '\\' && i + 1 < pattern.size() && pattern[i + 1] != '\n') {
      // The other digits of Unicode are never what the writer meant.
      const char next = pattern[++i];
      escaped += next == 'd' ? "[0-9]" : std::string{'\\', next};
    } else if (pattern[i] == '/' || pattern[i] == '\n' || pattern[i] == '\r') {
      escaped += fmt::format("\\x{:02x}", static_cast<int>(pattern[i]));
    } else if (pattern[i] != '$' || i + 1 < pattern.size()) {
      escaped += pattern[i];
    }
  }
  return fmt::format("/(?:{})/", escaped);
}

Grammar json_grammar(const Json& schema, std::string_view whitespace) {
  return {"start: " + lark_json(schema, whitespace)};
}

Grammar regex_grammar(std::string_view pattern) { return {"start: " + lark_regex(pattern)}; }

Grammar choice_grammar(const std::vector<std::string>& choices) {
  if (choices.empty()) fail("'choice' must list at least one text");
  std::string options;
  for (const std::string& choice : choices) options.append(options.empty() ? "" : " | ").append(lark_string(choice));
  return {"start: CHOICE\nCHOICE: " + options};
}

Grammar written_grammar(std::string_view text) {
  check_grammar_size(text.size());
  return {is_gbnf(text) ? gbnf_to_lark(text) : std::string(text)};
}

Grammar structural_tag_grammar(const Json& specification) {
  if (!specification.contains("structures") || !specification.contains("triggers")) {
    fail("a structural tag needs 'structures' and 'triggers'; the form with 'format' is not supported");
  }
  const Json& triggers = specification["triggers"];
  const auto head_of = [](const Json& trigger) { return trigger.is_string() ? trigger.get<std::string>() : ""; };
  std::string names;
  std::string rules;
  int count = 0;
  for (const Json& structure : specification["structures"]) {
    const std::string begin = string_member(structure, "begin");
    const auto trigger = std::find_if(triggers.begin(), triggers.end(), [&](const Json& one) {
      return !head_of(one).empty() && begin.starts_with(head_of(one));
    });
    if (trigger == triggers.end()) fail("no trigger of the structural tag begins '{}'", printable(begin));
    const std::string head = head_of(*trigger);
    names += fmt::format("{}tag_{}", count > 0 ? " | " : "", count);
    rules += fmt::format("tag_{0}: lead_{0} {1} {2} {3}\nlead_{0}[lazy]: TEXT {4}\n", count++,
                         lark_string(begin.substr(head.size())), lark_json(structure.value("schema", Json::object())),
                         lark_string(string_member(structure, "end")), lark_string(head));
    check_grammar_size(rules.size());
  }
  if (count == 0) fail("a structural tag needs at least one structure");
  return {fmt::format("start: ({})* TEXT\nTEXT: {}\n{}", names, kAnyText, rules)};
}

}  // namespace nibble
