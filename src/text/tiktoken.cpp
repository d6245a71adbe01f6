#include "text/tiktoken.h"

#include <openssl/evp.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_set>
#include <vector>

#include "base/error.h"
#include "base/os/text_file.h"
#include "base/strings.h"
#include "text/byte_level.h"
#include "text/tokenizer_config.h"

namespace nibble {
namespace {

constexpr size_t kSpecialIds = 256;
// Every cut of a token is tried.
constexpr size_t kMaxTokenBytes = 1024;

// As o200k, but a run of Han stands apart, and a slash does not join the line ends before it.
constexpr std::string_view kWords =
    R"(\p{Han}+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*)"
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

using TokenSet = std::unordered_set<std::string_view>;

std::optional<std::string> from_base64(std::string_view text) {
  const size_t padding = text.size() - (text.find_last_not_of('=') + 1);
  if (text.size() > 2 * kMaxTokenBytes || text.find('=') < text.size() - padding) return std::nullopt;
  std::string bytes(text.size(), '\0');
  // Its count includes a byte for each '='.
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                   reinterpret_cast<const unsigned char*>(text.data()), static_cast<int>(text.size()));
  if (size <= 0 || padding > 2) return std::nullopt;
  bytes.resize(size - padding);
  return bytes;
}

std::optional<size_t> read_number(std::string_view digits) {
  size_t number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(number) : std::nullopt;
}

// The bytes of each token, by rank.
std::vector<std::string> read_tokens(const std::filesystem::path& file) {
  std::vector<std::string> lines = split(read_text_file(file), '\n');
  std::erase_if(lines, [](const std::string& line) { return trim(line).empty(); });
  std::vector<std::string> tokens(lines.size());
  for (const std::string_view line : lines) {
    const size_t space = std::min(line.find(' '), line.size());
    std::optional<std::string> bytes = from_base64(line.substr(0, space));
    const std::optional<size_t> rank = read_number(trim(line.substr(space)));
    if (!bytes || bytes->empty() || bytes->size() > kMaxTokenBytes || !rank) {
      fail("{} has the line '{}', where a token of 1 to {} bytes in base64 and its rank should be", file.string(),
           printable(line, 60), kMaxTokenBytes);
    }
    if (*rank >= tokens.size() || !tokens[*rank].empty()) {
      fail("{} has {} tokens, so their ranks should be 0 to {}, once each, but it has {}{}", file.string(),
           tokens.size(), tokens.size() - 1, *rank, *rank < tokens.size() ? " twice" : "");
    }
    tokens[*rank] = *std::move(bytes);
  }
  return tokens;
}

TokenSet checked_set(const std::vector<std::string>& tokens, const std::filesystem::path& file) {
  TokenSet set(tokens.size());
  for (const std::string& token : tokens) {
    if (!set.insert(token).second) fail("{} has the token '{}' twice", file.string(), printable(token, 60));
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (!set.contains(std::string(1, static_cast<char>(byte)))) {
      fail("{} has no token for the byte {:#04x}, so it cannot spell every text", file.string(), byte);
    }
  }
  return set;
}

// Their ids follow the ranks. tokenizer_settings() says which of the named ones are special.
Json special_tokens(const TokenSet& tokens, const Json& config, const std::filesystem::path& file) {
  const size_t first = tokens.size();
  std::vector<std::string> names;
  for (size_t id = first; id < first + kSpecialIds; ++id) names.push_back(fmt::format("<|reserved_token_{}|>", id));
  const Json named = config.value("added_tokens_decoder", Json());
  for (const auto& [digits, token] : named.items()) {
    const size_t id = read_number(digits).value_or(0);
    if (id < first || id >= first + kSpecialIds) {
      fail(
          "{} has {} tokens, so the special ids are {} to {}, but tokenizer_config.json gives '{}' the id {}. The file "
          "is incomplete, or another model's",
          file.string(), first, first, first + kSpecialIds - 1, printable(token_text(token), 60),
          printable(digits, 20));
    }
    names[id - first] = token_text(token);
  }

  Json added = Json::array();
  TokenSet seen;
  for (const std::string& name : names) {
    // The crate would give it no id of its own, and so move all that follow.
    if (name.empty() || !seen.insert(name).second || tokens.contains(from_byte_level(name))) {
      fail("the special token '{}' of tokenizer_config.json is empty, repeated, or also in {}", printable(name, 60),
           file.string());
    }
    added.push_back({{"id", first + added.size()},
                     {"content", name},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"normalized", false},
                     {"special", true}});
  }
  return added;
}

std::string spelled(std::string_view bytes) { return Json(to_byte_level(bytes)).dump(); }

// tiktoken joins the two neighbours that make the token of the lowest rank, so each cut of a token is a merge. Only
// one of them can ever be reached, and so their order does not matter. It first looks for the whole word.
std::string model_json(const std::vector<std::string>& tokens, const TokenSet& set) {
  std::string vocabulary;
  std::string merges;
  for (size_t rank = 0; rank < tokens.size(); ++rank) {
    const std::string_view token = tokens[rank];
    vocabulary += fmt::format("{}{}:{}", rank == 0 ? "" : ",", spelled(token), rank);
    for (size_t cut = 1; cut < token.size(); ++cut) {
      if (!set.contains(token.substr(0, cut)) || !set.contains(token.substr(cut))) continue;
      merges += fmt::format("{}[{},{}]", merges.empty() ? "" : ",", spelled(token.substr(0, cut)),
                            spelled(token.substr(cut)));
    }
  }
  return fmt::format(R"({{"type":"BPE","ignore_merges":true,"vocab":{{{}}},"merges":[{}]}})", vocabulary, merges);
}

}  // namespace

std::string tiktoken_as_json(const std::filesystem::path& file, const Json& config) {
  const std::vector<std::string> tokens = read_tokens(file);
  const TokenSet set = checked_set(tokens, file);
  const Json steps = split_into_bytes(kWords, false);
  // As text, since each key that is added to a Json takes a search of the others.
  return fmt::format(R"({{"added_tokens":{},"pre_tokenizer":{},"decoder":{},"model":{}}})",
                     special_tokens(set, config, file).dump(), steps.dump(), steps["pretokenizers"].back().dump(),
                     model_json(tokens, set));
}

}  // namespace nibble
