#include "text/grammar/compiler.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/os/limits.h"
#include "text/bridge.h"
#include "text/grammar/grammar_cost.h"

namespace nibble {

// A grammar at its start. It never changes, so requests and their choices share it.
struct CompiledGrammar {
  CompiledGrammar(const BridgeVocabulary* vocabulary, std::string grammars, std::vector<int32_t> ends,
                  std::shared_ptr<MemoryQuota> memory, TimeQuota& time)
      : source(std::move(grammars)),
        end_tokens(std::move(ends)),
        matcher(vocabulary, source, std::move(memory), time),
        first_mask(matcher.advance({}, time)) {}

  int64_t bytes() const { return matcher.bytes() + std::ssize(source); }

  std::string source;
  std::vector<int32_t> end_tokens;
  Matcher matcher;
  std::vector<uint32_t> first_mask;
};

namespace {

constexpr size_t kMaxCachedGrammars = 256;

// The rules of a whole reply, in which @answer and @calls are the two parts of `grammar`.
std::string reply_rules(const Grammar& grammar, const Markup& markup, ReplyStart start) {
  const MessageSyntax* messages = markup.messages();
  const bool at_header = messages != nullptr && start != ReplyStart::content;
  std::string body = at_header ? lark_string(messages->answer_header) + " @answer" : "@answer";
  if (!grammar.calls.empty() && (messages == nullptr || at_header)) {
    body = grammar.lark.empty() ? "@calls" : fmt::format("({} | @calls)", body);
  }
  if (start == ReplyStart::content) return "start: " + body;
  if (at_header) {
    return fmt::format("start: ({} thought {})? {}\nthought[lazy]: {} {}", lark_string(messages->reasoning_header),
                       lark_string(MessageSyntax::kNext), body, kAnyText, lark_string(messages->end));
  }
  // The opening is lazy so that free text does not swallow it.
  return fmt::format("start: {} {}\nopening[lazy]: {}\nthought[lazy]: {} {}\nGAP: /\\n{{1,2}}/",
                     start == ReplyStart::reasoning ? "thought GAP?" : "(opening thought GAP?)?", body,
                     lark_string(markup.reasoning->open), kAnyText, lark_string(markup.reasoning->close));
}

// What the choices of one request share.
struct RequestGrammar {
  std::shared_ptr<const CompiledGrammar> compiled;
  std::shared_ptr<MemoryQuota> memory;
  std::shared_ptr<TimeQuota> time;
  TimeQuota::Duration mask_time;
};

// It has no matcher of its own until its second mask, so a choice that waits holds nothing.
class GrammarFilter final : public TokenFilter {
 public:
  explicit GrammarFilter(RequestGrammar shared) : shared_(std::move(shared)) {}

  std::span<const uint32_t> allowed() override {
    if (!accepted_.empty()) advance();
    return matcher_ ? mask_ : shared_.compiled->first_mask;
  }

  void accept(int32_t token) override {
    if (std::ranges::count(shared_.compiled->end_tokens, token) == 0) accepted_.push_back(token);
  }

 private:
  void advance() {
    shared_.time->refill(shared_.mask_time);
    try {
      if (!matcher_) matcher_.emplace(shared_.compiled->matcher, shared_.memory, *shared_.time);
      mask_ = matcher_->advance(std::exchange(accepted_, {}), *shared_.time);
    } catch (const std::bad_alloc&) {
      fail("the server ran out of memory while following the output's grammar");  // which ends only this request
    }
  }

  RequestGrammar shared_;
  std::optional<Matcher> matcher_;
  std::vector<int32_t> accepted_;  // since the last mask
  std::vector<uint32_t> mask_;
};

}  // namespace

int64_t default_grammar_memory() {
  const int64_t room = std::min(available_memory(), address_space_limit().value_or(INT64_MAX));
  return std::clamp(room / 4, int64_t{64} << 20, int64_t{4} << 30);
}

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, const Markup& markup, std::vector<int32_t> end_tokens,
                                 const GrammarLimits& limits)
    : tokenizer_(tokenizer),
      markup_(markup),
      end_tokens_(std::move(end_tokens)),
      limits_(limits),
      memory_(std::make_shared<MemoryQuota>(limits.memory)) {
  std::erase_if(end_tokens_, [&](int32_t token) { return token < 0 || token >= tokenizer.size(); });
}

std::vector<std::shared_ptr<TokenFilter>> GrammarCompiler::compile(const Grammar& grammar, ReplyStart start,
                                                                   int copies) const {
  check_grammar_size(grammar.lark.size() + grammar.calls.size());
  Json grammars = Json::array();
  grammars.push_back({{"lark_grammar", reply_rules(grammar, markup_, start)}});
  if (!grammar.calls.empty()) grammars.push_back({{"name", "calls"}, {"lark_grammar", grammar.calls}});
  if (grammar.calls.empty() || !grammar.lark.empty()) {
    grammars.push_back({{"name", "answer"}, {"lark_grammar", grammar.lark}});
  }
  std::string source = Json{{"grammars", std::move(grammars)}}.dump();

  Compiled compiled = find_cached(source);
  if (!compiled) {
    check_grammar_cost(grammar.lark);
    check_grammar_cost(grammar.calls);
    TimeQuota time(limits_.compile_time);
    compiled = std::make_shared<CompiledGrammar>(vocabulary(), std::move(source), end_tokens_, request_quota(), time);
    add_to_cache(compiled);
  }

  const RequestGrammar shared{compiled, request_quota(), std::make_shared<TimeQuota>(limits_.mask_reserve),
                              limits_.mask_time};
  std::vector<std::shared_ptr<TokenFilter>> filters(copies);
  std::ranges::generate(filters, [&] { return std::make_shared<GrammarFilter>(shared); });
  return filters;
}

const BridgeVocabulary* GrammarCompiler::vocabulary() const {
  const std::scoped_lock lock(vocabulary_mutex_);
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

std::shared_ptr<MemoryQuota> GrammarCompiler::request_quota() const {
  return std::make_shared<MemoryQuota>(limits_.memory / 2, memory_);
}

GrammarCompiler::Compiled GrammarCompiler::find_cached(const std::string& source) const {
  const std::scoped_lock lock(cache_mutex_);
  cache_.remove_if([](const Compiled& one) { return one->matcher.poisoned(); });
  const auto found = std::ranges::find(cache_, source, &CompiledGrammar::source);
  if (found == cache_.end()) return nullptr;
  cache_.splice(cache_.begin(), cache_, found);
  return cache_.front();
}

void GrammarCompiler::add_to_cache(const Compiled& compiled) const {
  const int64_t limit = limits_.memory / 4;
  if (compiled->bytes() > limit) return;
  const std::scoped_lock lock(cache_mutex_);
  cache_.remove_if([&](const Compiled& other) { return other->source == compiled->source; });
  cache_.push_front(compiled);
  int64_t bytes = 0;
  size_t count = 0;
  cache_.remove_if(
      [&](const Compiled& one) { return (bytes += one->bytes()) > limit || ++count > kMaxCachedGrammars; });
}

}  // namespace nibble
