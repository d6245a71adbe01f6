#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace nibble {

inline constexpr size_t kMaxGrammarBytes = size_t{1} << 20;

// A set of texts, in llguidance's dialect of Lark.
struct Grammar {
  std::string lark;
  // A second grammar, of replies that call tools, which the model may choose instead. With it, the first may be empty.
  std::string calls;

  bool operator==(const Grammar&) const = default;
};

// A weak model would pad without end.
inline constexpr std::string_view kUsualWhitespace = R"([ \n\t]{1,40})";

// `whitespace` is a pattern for what may stand between tokens of the JSON; if it is empty, nothing may.
Grammar json_grammar(const Json& schema, std::string_view whitespace = kUsualWhitespace);
Grammar regex_grammar(std::string_view pattern);
Grammar choice_grammar(const std::vector<std::string>& choices);
// Lark, or GBNF.
Grammar written_grammar(std::string_view text);
// Free text in which each of `triggers` must go on as one of `structures`: {begin, schema, end}.
Grammar structural_tag_grammar(const Json& specification);

// For those who write grammars: expressions in Lark.
inline constexpr std::string_view kAnyText = "/(?s:.*)/";
std::string lark_string(std::string_view text);
std::string lark_regex(std::string_view pattern);
std::string lark_json(const Json& given, std::string_view whitespace = kUsualWhitespace);
void check_grammar_size(size_t bytes);

}  // namespace nibble
