#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/json.h"

struct BridgeTokenizer;

namespace nibble {

// How a text or a pair is brought into an encoder's input. Special tokens are never cut.
struct Fitting {
  int max_tokens = 0;
  bool cut_left = false;
  bool add_special_tokens = true;
};

struct Segments {
  std::vector<int32_t> tokens;
  int second = 0;  // where the tokens of type 1 begin, if there are any
};

// A checkpoint's tokenizer.json or tiktoken.model. Any thread may use it.
class Tokenizer {
 public:
  // `config` is tokenizer_config.json, which may add tokens and change how text is split.
  Tokenizer(const std::filesystem::path& file, const Json& config);

  // `add_special_tokens` lets the tokenizer put in its own, such as one that begins the text.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;
  // Of a pair, the longer is cut first.
  Segments encode_to_fit(std::string_view first, std::optional<std::string_view> second, const Fitting& fitting) const;
  // A whole text, special tokens included. Bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const int32_t> tokens) const;

  // A model may have more ids than this. They stand for no text.
  int size() const { return static_cast<int>(tokens_.size()); }
  // What a token adds in the middle of a text, which may be part of a character.
  std::string_view bytes(int32_t token) const { return entry(token).bytes; }
  // As the vocabulary spells it.
  std::string_view spelling(int32_t token) const { return entry(token).spelling; }
  bool is_special(int32_t token) const { return entry(token).special; }
  std::optional<int32_t> find_added(std::string_view text) const;
  size_t longest_token_bytes() const { return longest_token_bytes_; }

 private:
  struct Entry {
    std::string spelling;
    std::string bytes;
    bool special = false;
  };

  const Entry& entry(int32_t token) const;
  void read_vocabulary(const std::filesystem::path& file);

  std::shared_ptr<BridgeTokenizer> handle_;
  std::vector<Entry> tokens_;
  std::unordered_map<std::string, int32_t> added_;
  size_t longest_token_bytes_ = 1;
  bool strips_first_space_ = false;
};

}  // namespace nibble
