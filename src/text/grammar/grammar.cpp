#include "text/grammar/grammar.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "text/bridge.h"
#include "text/grammar/gbnf.h"
#include "text/grammar/grammar_cost.h"

namespace nibble {
namespace {

// Only reserved, not used: enough for the deepest grammar of kMaxGrammarBytes.
constexpr size_t kCompilerStackBytes = size_t{1} << 30;
constexpr std::string_view kAnyText = "/(?s:.*)/";

std::string literal(std::string_view text) { return Json(text).dump(); }

// A format is only a hint, but llguidance refuses those that it cannot enforce, such as pydantic's "path".
void drop_unknown_formats(Json& node, bool keys_are_names = false) {
  const auto is_one_of = [](std::string_view word, std::initializer_list<std::string_view> words) {
    return std::ranges::count(words, word) != 0;
  };
  if (!node.is_structured()) return;
  if (!keys_are_names && node.contains("format") && node["format"].is_string() &&
      !is_one_of(node["format"].get_ref<const std::string&>(),
                 {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"})) {
    node.erase("format");
  }
  for (const auto& member : node.items()) {
    if (!keys_are_names && is_one_of(member.key(), {"const", "enum"})) continue;
    const bool lists_names = is_one_of(member.key(), {"properties", "patternProperties", "$defs", "definitions"});
    drop_unknown_formats(member.value(), !keys_are_names && lists_names);
  }
}

std::string inline_json(const Json& given, std::string_view whitespace = kUsualWhitespace) {
  if (!given.is_object() && !given.is_boolean()) fail("a JSON schema must be an object, not {}", given.type_name());
  Json schema = given == true ? Json::object() : given;
  drop_unknown_formats(schema);
  if (schema.is_object()) {
    // Most real schemas use oneOf where anyOf is meant.
    schema["x-guidance"] = {{"coerce_one_of", true}, {"whitespace_flexible", !whitespace.empty()}};
    if (!whitespace.empty()) schema["x-guidance"]["whitespace_pattern"] = whitespace;
  }
  return "%json " + schema.dump();
}

Json parameters_of(const Json& tool) {
  Json schema = tool.at("function").value("parameters", Json());
  if (schema.empty()) return {{"type", "object"}, {"additionalProperties", false}};
  if (schema.is_object() && !schema.contains("type")) schema["type"] = "object";
  return schema;
}

std::string string_member(const Json& object, const char* key) {
  if (object.contains(key) && object[key].is_string()) return object[key];
  fail("each of a structural tag's 'structures' needs a string in '{}'", key);
}

// The rules of a whole reply, in which @answer is the grammar proper.
std::string reply_rules(const Markup& markup, ReplyStart start) {
  if (start == ReplyStart::content) return "start: @answer";
  if (markup.harmony) {
    return fmt::format(
        "start: (\"<|channel|>analysis<|message|>\" thought \"<|start|>assistant\")? \"<|channel|>final<|message|>\" "
        "@answer\n"
        "thought[lazy]: {} \"<|end|>\"",
        kAnyText);
  }
  const std::string opening = start == ReplyStart::reasoning ? "" : literal(markup.reasoning->open);
  return fmt::format("start: ({} thought GAP?){} @answer\nthought[lazy]: {} {}\nGAP: /\\n{{1,2}}/", opening,
                     start == ReplyStart::reasoning ? "" : "?", kAnyText, literal(markup.reasoning->close));
}

class GrammarFilter final : public TokenFilter {
 public:
  GrammarFilter(std::shared_ptr<BridgeMatcher> matcher, std::vector<int32_t> end_tokens)
      : matcher_(std::move(matcher)), end_tokens_(std::move(end_tokens)) {}

  std::span<const uint32_t> allowed() override {
    if (mask_.empty()) mask_ = bridge::words<uint32_t>(bridge::call(kContext, bridge_matcher_mask, matcher_.get()));
    return mask_;
  }

  void accept(int32_t token) override {
    if (std::ranges::find(end_tokens_, token) != end_tokens_.end()) return;
    mask_.clear();
    bridge::call(kContext, bridge_matcher_accept, matcher_.get(), token);
  }

  std::shared_ptr<GrammarFilter> clone() const {
    auto copy = std::make_shared<GrammarFilter>(*this);
    copy->matcher_ = bridge::create(kContext, bridge_matcher_free, bridge_matcher_clone, matcher_.get());
    return copy;
  }

 private:
  static constexpr std::string_view kContext = "the output's grammar cannot be followed";

  std::shared_ptr<BridgeMatcher> matcher_;
  std::vector<int32_t> end_tokens_;
  std::vector<uint32_t> mask_;
};

}  // namespace

Grammar json_grammar(const Json& schema, std::string_view whitespace) {
  return {"start: " + inline_json(schema, whitespace)};
}

Grammar regex_grammar(std::string_view pattern) {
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
  return {fmt::format("start: /(?:{})/", escaped)};
}

Grammar choice_grammar(const std::vector<std::string>& choices) {
  if (choices.empty()) fail("'choice' must list at least one text");
  std::string options;
  for (const std::string& choice : choices) options.append(options.empty() ? "" : " | ").append(literal(choice));
  return {"start: CHOICE\nCHOICE: " + options};
}

Grammar written_grammar(std::string_view text) { return {is_gbnf(text) ? gbnf_to_lark(text) : std::string(text)}; }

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
                         literal(begin.substr(head.size())), inline_json(structure.value("schema", Json::object())),
                         literal(string_member(structure, "end")), literal(head));
    if (rules.size() > kMaxGrammarBytes) break;  // compile() refuses it
  }
  if (count == 0) fail("a structural tag needs at least one structure");
  return {fmt::format("start: ({})* TEXT\nTEXT: {}\n{}", names, kAnyText, rules)};
}

Grammar arguments_grammar(const Json& tool) { return json_grammar(parameters_of(tool)); }

Grammar call_list_grammar(const Json& tools, bool several) {
  // Each schema stays a document of its own, so that its references resolve.
  std::string calls;
  for (const Json& tool : tools) {
    const std::string head = fmt::format(R"({{"name": {}, "arguments": )", tool.at("function").at("name").dump());
    calls += fmt::format("{}{} {} \"}}\"\n", calls.empty() ? "call: " : "  | ", literal(head),
                         inline_json(parameters_of(tool)));
  }
  return {fmt::format("start: \"[\" call {} \"]\"\n{}", several ? "(\", \" call)*" : "", calls)};
}

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, const Markup& markup, std::vector<int32_t> end_tokens)
    : tokenizer_(tokenizer), markup_(markup), end_tokens_(std::move(end_tokens)) {
  std::erase_if(end_tokens_, [&](int32_t token) { return token < 0 || token >= tokenizer.size(); });
}

const BridgeVocabulary* GrammarCompiler::vocabulary() const {
  const std::scoped_lock lock(mutex_);
  if (vocabulary_) return vocabulary_.get();

  // Markers count as text, as they do for the parsers, so it does not matter which tokens spell them.
  const std::vector<int32_t> markers = markup_.marker_tokens(tokenizer_, true);
  std::vector<std::string> texts(tokenizer_.size());
  std::vector<BridgeBytes> lent;
  for (int32_t token = 0; token < tokenizer_.size(); ++token) {
    const bool hidden = std::ranges::count(end_tokens_, token) > 0 ||
                        (tokenizer_.is_special(token) && std::ranges::count(markers, token) == 0);
    texts[token].append(hidden ? "\xFF" : "").append(tokenizer_.bytes(token));
    if (!hidden && texts[token].starts_with('\xFF')) texts[token].clear();
    lent.push_back(bridge::lend(texts[token]));
  }
  vocabulary_ = bridge::create("this model's output cannot be constrained", bridge_vocabulary_free,
                               bridge_vocabulary_new, BridgeTokenTexts{lent.data(), lent.size()},
                               BridgeTokenIds{end_tokens_.data(), end_tokens_.size()});
  return vocabulary_.get();
}

std::vector<std::shared_ptr<TokenFilter>> GrammarCompiler::compile(const Grammar& grammar, ReplyStart start,
                                                                   int copies) const {
  if (grammar.lark.size() > kMaxGrammarBytes) {
    fail("the schema or grammar is larger than {}", format_bytes(kMaxGrammarBytes));
  }
  check_grammar_cost(grammar.lark);
  Json grammars = Json::array();
  grammars.push_back({{"lark_grammar", reply_rules(markup_, start)}});
  grammars.push_back({{"name", "answer"}, {"lark_grammar", grammar.lark}});
  const std::string request = Json{{"grammars", std::move(grammars)}}.dump();
  auto first = std::make_shared<GrammarFilter>(
      bridge::create("the schema or grammar is not usable", bridge_matcher_free, bridge_matcher_new, vocabulary(),
                     bridge::lend(request), kCompilerStackBytes),
      end_tokens_);
  first->allowed();  // the costliest mask, computed off the engine's thread

  std::vector<std::shared_ptr<TokenFilter>> filters = {first};
  while (std::ssize(filters) < copies) filters.push_back(first->clone());
  return filters;
}

}  // namespace nibble
