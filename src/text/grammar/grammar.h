#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "engine/request.h"
#include "text/reply/markup.h"

struct BridgeVocabulary;

namespace nibble {

inline constexpr size_t kMaxGrammarBytes = size_t{1} << 20;

// A set of texts, in llguidance's dialect of Lark.
struct Grammar {
  std::string lark;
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
// The arguments of one of the API's tools.
Grammar arguments_grammar(const Json& tool);
// [{"name": "f", "arguments": {...}}, ...]
Grammar call_list_grammar(const Json& tools, bool several);

// Makes filters that hold a model's output to a grammar. Any thread may use it.
class GrammarCompiler {
 public:
  GrammarCompiler(const Tokenizer& tokenizer, const Markup& markup, std::vector<int32_t> end_tokens);

  // Reasoning that `start` leaves room for may come first, and is free. Throws if the grammar is invalid or too costly.
  std::vector<std::shared_ptr<TokenFilter>> compile(const Grammar& grammar, ReplyStart start, int copies) const;

 private:
  const BridgeVocabulary* vocabulary() const;

  const Tokenizer& tokenizer_;
  Markup markup_;
  std::vector<int32_t> end_tokens_;
  // Indexing a large vocabulary takes a while, and most servers never need it.
  mutable std::mutex mutex_;
  mutable std::shared_ptr<BridgeVocabulary> vocabulary_;
};

}  // namespace nibble
