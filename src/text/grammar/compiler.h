#pragma once

#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/request.h"
#include "text/grammar/grammar.h"
#include "text/grammar/matcher.h"
#include "text/reply/markup.h"

namespace nibble {

// A quarter of what the process could still take, from 64 MiB to 4 GiB.
int64_t default_grammar_memory();

// Times are the processor's.
struct GrammarLimits {
  // For all grammars. One request may have half of it, and the cache a quarter.
  int64_t memory = default_grammar_memory();
  std::chrono::milliseconds compile_time{10'000};
  // A request's masks may take `mask_time` each, and run over that by `mask_reserve` between them.
  std::chrono::milliseconds mask_time{20};
  std::chrono::milliseconds mask_reserve{2'000};
};

struct CompiledGrammar;

// Makes filters that hold a model's output to a grammar, and keeps the latest grammars compiled. Any thread may use it,
// and the filters may run beside each other and outlive it.
class GrammarCompiler {
 public:
  GrammarCompiler(const Tokenizer& tokenizer, const Markup& markup, std::vector<int32_t> end_tokens,
                  const GrammarLimits& limits = {});

  // Reasoning that `start` leaves room for may come first, and is free. Throws if the grammar is invalid or too costly.
  std::vector<std::shared_ptr<TokenFilter>> compile(const Grammar& grammar, ReplyStart start, int copies) const;
  // What the cache and all filters hold.
  int64_t bytes() const { return memory_->used(); }

 private:
  using Compiled = std::shared_ptr<const CompiledGrammar>;

  const BridgeVocabulary* vocabulary() const;
  std::shared_ptr<MemoryQuota> request_quota() const;
  Compiled find_cached(const std::string& source) const;
  void add_to_cache(const Compiled& compiled) const;

  const Tokenizer& tokenizer_;
  Markup markup_;
  std::vector<int32_t> end_tokens_;
  GrammarLimits limits_;
  std::shared_ptr<MemoryQuota> memory_;
  // Indexing a large vocabulary takes a while, and most servers never need it.
  mutable std::mutex vocabulary_mutex_;
  mutable std::shared_ptr<BridgeVocabulary> vocabulary_;
  mutable std::mutex cache_mutex_;
  mutable std::list<Compiled> cache_;  // the most recently used first
};

}  // namespace nibble
