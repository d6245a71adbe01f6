#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

// The C interface of the Rust library in bridge/. A function returns true and may write a result to its sink, or
// returns false and writes a message there; a panic is one more failure. Spans are borrowed for the length of a call.
// Any number of threads may share a handle that is passed as const.
extern "C" {

struct BridgeBytes {
  const char* data;
  size_t size;
};

struct BridgeTokenTexts {
  const BridgeBytes* data;
  size_t size;
};

struct BridgeFitting {
  size_t max_tokens;
  bool cut_left;
  bool special;
};

struct BridgeTokenIds {
  const int32_t* data;
  size_t size;
};

struct BridgeSink {
  void* target;
  void (*assign)(void* target, BridgeBytes bytes) noexcept;
};

struct BridgeTokenizer;
using BridgeTokenVisitor = void (*)(void* target, uint32_t id, BridgeBytes spelling, bool added, bool special) noexcept;
bool bridge_tokenizer_new(BridgeBytes json, BridgeTokenizer** handle, BridgeSink sink);
void bridge_tokenizer_free(BridgeTokenizer* tokenizer);
// Writes JSON: its "decoder", and its "added_tokens" by id.
bool bridge_tokenizer_describe(const BridgeTokenizer* tokenizer, BridgeSink sink);
// Takes JSON: a list of all its "added_tokens", "split_special_tokens", "lowercase", and any "normalizer",
// "pre_tokenizer" or "decoder" that replaces its own.
bool bridge_tokenizer_configure(BridgeTokenizer* tokenizer, BridgeBytes json, BridgeSink sink);
// Visits the model's tokens, then the added ones.
bool bridge_tokenizer_list(const BridgeTokenizer* tokenizer, void* target, BridgeTokenVisitor visit, BridgeSink sink);
// Writes 32-bit ids.
bool bridge_tokenizer_encode(const BridgeTokenizer* tokenizer, BridgeBytes text, bool special, BridgeSink sink);
// For one text or a pair, cut from the longer first. Writes the ids, and then as many type ids.
bool bridge_tokenizer_encode_to_fit(const BridgeTokenizer* tokenizer, BridgeTokenTexts texts, BridgeFitting fitting,
                                    BridgeSink sink);

// What templates need of Python. `names` is a JSON list of filters, and of string methods with a leading dot. `call`
// takes one of them, with JSON for [[subject, arguments...], {keywords}], and writes JSON.
struct BridgePython {
  BridgeBytes names;
  bool (*call)(BridgeBytes name, BridgeBytes arguments, BridgeSink sink) noexcept;
};
// With no variables it only compiles. A template can overflow the stack, exhaust memory or never end.
bool bridge_template_render(BridgeBytes source, BridgeBytes json_variables, const BridgePython* python,
                            BridgeSink sink);

struct BridgeVocabulary;
// A token whose text begins with the byte 0xFF is special: no text in a grammar matches it.
bool bridge_vocabulary_new(BridgeTokenTexts tokens, BridgeTokenIds end_tokens, BridgeVocabulary** handle,
                           BridgeSink sink);
void bridge_vocabulary_free(BridgeVocabulary* vocabulary);

// Hears of the bytes that a call takes, or gives back if negative. The call fails if it says no to a taking.
struct BridgeMeter {
  void* target;
  bool (*charge)(void* target, ptrdiff_t bytes) noexcept;
};

struct BridgeMatcher;
// Takes llguidance's JSON list of grammars, and recurses as deep as their rules go.
bool bridge_matcher_new(const BridgeVocabulary* vocabulary, BridgeBytes grammars, BridgeMeter meter,
                        BridgeMatcher** handle, BridgeSink sink);
bool bridge_matcher_clone(const BridgeMatcher* matcher, BridgeMeter meter, BridgeMatcher** handle, BridgeSink sink);
void bridge_matcher_free(BridgeMatcher* matcher);
// Takes the tokens, and writes 32-bit words with a bit for each token that may come next.
bool bridge_matcher_advance(BridgeMatcher* matcher, BridgeTokenIds tokens, BridgeMeter meter, BridgeSink sink);

}  // extern "C"

namespace nibble::bridge {

inline BridgeBytes lend(std::string_view text) { return {text.data(), text.size()}; }
inline std::string_view view(BridgeBytes bytes) { return {bytes.data, bytes.size}; }

// The crates quote the source under a message, in numbered lines with a row of carets. It is seldom the user's own.
inline std::string without_excerpt(std::string_view message) {
  std::string kept;
  while (!message.empty()) {
    const std::string_view line = message.substr(0, message.find('\n'));
    message.remove_prefix(std::min(line.size() + 1, message.size()));
    const size_t start = line.find_first_not_of(" ^0123456789");
    if (start == std::string_view::npos || line[start] == '|') continue;
    kept.append(kept.empty() ? "" : " ").append(line.substr(line.find_first_not_of(' ')));
  }
  return kept;
}

// Gives what `function` writes, or throws its message after `context`.
template <class Function, class... Args>
std::string call(std::string_view context, Function function, Args... args) {
  std::string written;
  const auto assign = [](void* target, BridgeBytes bytes) noexcept {
    *static_cast<std::string*>(target) = view(bytes);
  };
  if (!function(args..., BridgeSink{&written, assign})) {
    if (written.starts_with("panic: out of memory")) throw std::bad_alloc();
    fail("{}: {}", context, printable(without_excerpt(written), 600));
  }
  return written;
}

template <class Handle, class Function, class... Args>
std::shared_ptr<Handle> create(std::string_view context, void (*destroy)(Handle*), Function function, Args... args) {
  Handle* handle = nullptr;
  call(context, function, args..., &handle);
  return {handle, destroy};
}

template <class Word>
std::vector<Word> words(std::string_view bytes) {
  std::vector<Word> result(bytes.size() / sizeof(Word));
  if (!result.empty()) std::memcpy(result.data(), bytes.data(), bytes.size());
  return result;
}

}  // namespace nibble::bridge
