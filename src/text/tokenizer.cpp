#include "text/tokenizer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/os/text_file.h"
#include "base/requests/cancellation.h"
#include "base/requests/memory_budget.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/bridge.h"
#include "text/byte_level.h"
#include "text/tiktoken.h"
#include "text/tokenizer_config.h"

namespace nibble {
namespace {

constexpr uint32_t kMaxTokenId = 1 << 22;
constexpr size_t kMaxDecodedBytes = size_t{64} << 20;
constexpr size_t kMemoryPerByte = 512;  // to tokenize, measured on text of which each byte is a word

struct ListedToken {
  uint32_t id;
  std::string spelling;
  bool added;
  bool special;
};

std::vector<ListedToken> list_tokens(const BridgeTokenizer* handle) {
  std::vector<ListedToken> tokens;
  const auto visit = [](void* target, uint32_t id, BridgeBytes spelling, bool added, bool special) noexcept {
    static_cast<std::vector<ListedToken>*>(target)->push_back(
        {id, std::string(bridge::view(spelling)), added, special});
  };
  bridge::call("cannot list the vocabulary", bridge_tokenizer_list, handle, &tokens, visit);
  return tokens;
}

// A tokenizer's decoder, reduced to what it does to each token. That gives a token's exact bytes, which streams,
// log-probabilities and grammars all need.
struct Decoder {
  bool byte_level = false;
  bool byte_fallback = false;
  bool joins_with_spaces = false;
  bool strips_first_space = false;
  std::string continuation;  // WordPiece's mark of a token that goes on with a word
  std::vector<std::pair<std::string, std::string>> replacements;

  void add(const Json& step, const std::filesystem::path& file) {
    if (step.is_null()) {
      joins_with_spaces = strips_first_space = true;
      return;
    }
    const std::string type = step.at("type");
    if (type == "Sequence") {
      for (const Json& inner : step.at("decoders")) add(inner, file);
    } else if (type == "ByteLevel") {
      byte_level = true;
    } else if (type == "ByteFallback") {
      byte_fallback = true;
    } else if (type == "WordPiece") {
      joins_with_spaces = strips_first_space = true;
      continuation = step.at("prefix");
    } else if (type == "Metaspace") {
      replacements.emplace_back(step.at("replacement"), " ");
      strips_first_space = step.at("prepend_scheme") != "never";
    } else if (type == "Replace" && step.at("pattern").contains("String")) {
      replacements.emplace_back(step.at("pattern").at("String"), step.at("content"));
    } else if (type == "Strip" && step.at("content") == " " && step.at("start") <= 1 && step.at("stop") == 0) {
      strips_first_space = step.at("start") == 1;
    } else if (type != "Fuse") {
      fail("{} has a decoder that is not supported: {}. Byte-level, SentencePiece and WordPiece vocabularies are.",
           file.string(), printable(step.dump()));
    }
  }

  std::string bytes(const ListedToken& token) const {
    std::string text = token.spelling;
    if (byte_fallback && text.size() == 6 && text.starts_with("<0x") && text.ends_with('>')) {
      uint8_t byte = 0;
      if (std::from_chars(&text[3], &text[5], byte, 16).ptr == &text[5]) return {static_cast<char>(byte)};
    }
    if (byte_level && !token.added) text = from_byte_level(text);
    for (const auto& [from, to] : replacements) text = replace_all(text, from, to);
    if (!continuation.empty() && text.starts_with(continuation)) return text.substr(continuation.size());
    return joins_with_spaces ? " " + text : text;
  }
};

Json describe(const BridgeTokenizer* handle) {
  return parse_json(bridge::call("cannot read the tokenizer", bridge_tokenizer_describe, handle), "the tokenizer");
}

}  // namespace

Tokenizer::Tokenizer(const std::filesystem::path& file, const Json& config) {
  const std::string context = file.string() + " is not a usable tokenizer";
  const std::string text = file.extension() == ".json" ? read_text_file(file) : tiktoken_as_json(file, config);
  handle_ = bridge::create(context, bridge_tokenizer_free, bridge_tokenizer_new, bridge::lend(text));
  const Json settings = tokenizer_settings(describe(handle_.get()), config);
  bridge::call(context, bridge_tokenizer_configure, handle_.get(), bridge::lend(settings.dump()));
  read_vocabulary(file);
}

void Tokenizer::read_vocabulary(const std::filesystem::path& file) {
  Decoder decoder;
  decoder.add(describe(handle_.get())["decoder"], file);
  strips_first_space_ = decoder.strips_first_space;

  for (const ListedToken& token : list_tokens(handle_.get())) {
    if (token.id >= kMaxTokenId) {
      fail("{} has the token id {}; ids must be below {}", file.string(), token.id, kMaxTokenId);
    }
    if (token.id >= tokens_.size()) tokens_.resize(token.id + 1);
    tokens_[token.id] = {token.spelling, decoder.bytes(token), token.special};
    if (token.added) added_[token.spelling] = static_cast<int32_t>(token.id);
    longest_token_bytes_ = std::max(longest_token_bytes_, tokens_[token.id].bytes.size());
  }
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  CancellationScope::throw_if_cancelled();
  const MemoryLease memory(text.size() * kMemoryPerByte);
  return bridge::words<int32_t>(bridge::call("cannot tokenize the text", bridge_tokenizer_encode, handle_.get(),
                                             bridge::lend(text), add_special_tokens));
}

Segments Tokenizer::encode_to_fit(std::string_view first, std::optional<std::string_view> second,
                                  const Fitting& fitting) const {
  CancellationScope::throw_if_cancelled();
  const std::array texts = {bridge::lend(first), bridge::lend(second.value_or(""))};
  const MemoryLease memory((texts[0].size + texts[1].size) * kMemoryPerByte);
  const std::vector<int32_t> words = bridge::words<int32_t>(bridge::call(
      "cannot tokenize the text", bridge_tokenizer_encode_to_fit, handle_.get(),
      BridgeTokenTexts{texts.data(), second ? 2U : 1U},
      BridgeFitting{static_cast<size_t>(fitting.max_tokens), fitting.cut_left, fitting.add_special_tokens}));
  const auto types = words.begin() + std::ssize(words) / 2;
  const auto second_type = std::find(types, words.end(), 1);
  return {{words.begin(), types}, second_type == words.end() ? 0 : static_cast<int>(second_type - types)};
}

std::string Tokenizer::decode(std::span<const int32_t> tokens) const {
  LeasedText text;
  for (const int32_t token : tokens) {
    text += bytes(token);
    if (text.size() > kMaxDecodedBytes) fail("the tokens spell more than {} of text", format_bytes(kMaxDecodedBytes));
  }
  const MemoryLease memory(text.size() * 8);  // mending copies it, and may triple it
  return to_valid_utf8(
      std::string_view(text.text()).substr(strips_first_space_ && text.text().starts_with(' ') ? 1 : 0));
}

std::optional<int32_t> Tokenizer::find_added(std::string_view text) const {
  const auto found = added_.find(std::string(text));
  return found == added_.end() ? std::nullopt : std::optional(found->second);
}

const Tokenizer::Entry& Tokenizer::entry(int32_t token) const {
  static const Entry kNothing;
  return token >= 0 && token < size() ? tokens_[token] : kNothing;
}

}  // namespace nibble
