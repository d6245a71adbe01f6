#include "text/tokenizer_config.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <vector>

#include "base/strings.h"
#include "models/tokenizer_class.h"

namespace nibble {
namespace {

constexpr std::string_view kQwen2Words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
// Combining marks belong to their words.
constexpr std::string_view kQwen35Words = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
                                          R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

bool flag(const Json& object, const char* key, bool fallback) {
  return object.contains(key) && object[key].is_boolean() ? object[key].get<bool>() : fallback;
}

Json added_token(const Json& value, bool special) {
  special = special || flag(value, "special", false);
  return {{"content", token_text(value)},
          {"single_word", flag(value, "single_word", false)},
          {"lstrip", flag(value, "lstrip", false)},
          {"rstrip", flag(value, "rstrip", false)},
          {"normalized", flag(value, "normalized", !special)},
          {"special", special}};
}

std::map<uint64_t, Json> by_id(const Json& tokens) {
  std::map<uint64_t, Json> ordered;
  for (const auto& [digits, token] : tokens.items()) {
    uint64_t id = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), id);
    ordered[id] = token;
  }
  return ordered;
}

// In the order in which new ones get their ids.
std::vector<Json> named_tokens(const Json& config) {
  std::vector<Json> tokens;
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    tokens.push_back(config.value(name, Json()));
  }
  for (const auto& [name, token] : config.items()) {
    if (name.ends_with("_token")) tokens.push_back(token);
  }
  for (const char* name : {"extra_special_tokens", "additional_special_tokens"}) {
    for (const Json& token : config.value(name, Json())) tokens.push_back(token);
  }
  return tokens;
}

// The config's own definition of a token wins over tokenizer.json's, and that wins over added_tokens.json.
Json added_tokens(const Json& description, const Json& config) {
  const std::vector<Json> named = named_tokens(config);
  std::map<uint64_t, Json> known = by_id(description["added_tokens"]);
  const Json listed = config.value("added_tokens", Json());
  for (const auto& [text, id] : listed.items()) {
    const auto is_this = [&name = text](const Json& token) { return token_text(token) == name; };
    if (id.is_number_unsigned()) known.emplace(id, added_token(text, std::ranges::any_of(named, is_this)));
  }

  Json tokens = Json::array();
  std::unordered_map<std::string, size_t> places;
  const auto place_of = [&](const Json& token) -> Json& {
    const auto [place, is_new] = places.emplace(token_text(token), tokens.size());
    if (is_new) tokens.push_back(token);
    return tokens[place->second];
  };
  for (const auto& [id, token] : known) place_of(token);
  for (const auto& [id, token] : by_id(config.value("added_tokens_decoder", Json()))) {
    place_of(token) = added_token(token, false);
  }
  for (const Json& token : named) place_of(added_token(token, true))["special"] = true;
  return tokens;
}

Json replace_step(const char* from, const char* to) {
  return {{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
}

Json sentencepiece_decoder(bool strips_first_space) {
  Json steps = Json::array({replace_step("▁", " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
  if (strips_first_space) steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  return {{"type", "Sequence"}, {"decoders", steps}};
}

// Only a legacy tokenizer puts a space after each special token.
Json llama_steps(const Json& config) {
  const bool prefix = flag(config, "add_prefix_space", true);
  const char* where = flag(config, "legacy", false) ? "always" : "first";
  return {
      {"normalizer", nullptr},
      {"pre_tokenizer",
       {{"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", prefix ? where : "never"}, {"split", false}}},
      {"decoder", sentencepiece_decoder(prefix)}};
}

Json gemma_steps() {
  return {
      {"normalizer", replace_step(" ", "▁")}, {"pre_tokenizer", nullptr}, {"decoder", sentencepiece_decoder(false)}};
}

Json qwen_steps(std::string_view words, const Json& config) {
  return {{"normalizer", {{"type", "NFC"}}},
          {"pre_tokenizer", split_into_bytes(words, flag(config, "add_prefix_space", false))}};
}

Json bert_steps(const Json& config) {
  return {{"normalizer",
           {{"type", "BertNormalizer"},
            {"clean_text", true},
            {"handle_chinese_chars", flag(config, "tokenize_chinese_chars", true)},
            {"strip_accents", config.value("strip_accents", Json())},
            {"lowercase", flag(config, "do_lower_case", true)}}}};
}

Json xlm_roberta_steps(const Json& config) {
  const Json spaces = {{"type", "Metaspace"},
                       {"replacement", "▁"},
                       {"prepend_scheme", flag(config, "add_prefix_space", true) ? "always" : "never"}};
  return {{"pre_tokenizer",
           {{"type", "Sequence"}, {"pretokenizers", Json::array({{{"type", "WhitespaceSplit"}}, spaces})}}}};
}

// These classes keep only the file's vocabulary. One that is named for a vocabulary of the other kind would turn text
// into nonsense, so it is not followed.
Json steps_of_class(const Json& description, const Json& config) {
  const std::string name = tokenizer_class(config);
  const std::string decoder = description["decoder"].dump();
  if (name == "LlamaTokenizer" && contains(decoder, "ByteFallback")) return llama_steps(config);
  if (name == "GemmaTokenizer" && contains(decoder, "ByteFallback")) return gemma_steps();
  if (name == "Qwen2Tokenizer" && contains(decoder, "ByteLevel")) return qwen_steps(kQwen2Words, config);
  if (name == "Qwen3_5Tokenizer" && contains(decoder, "ByteLevel")) return qwen_steps(kQwen35Words, config);
  if (name == "BertTokenizer" && contains(decoder, "WordPiece")) return bert_steps(config);
  if (name == "XLMRobertaTokenizer" && contains(decoder, "Metaspace")) return xlm_roberta_steps(config);
  return Json::object();
}

}  // namespace

std::string token_text(const Json& value) {
  const Json& text = value.contains("content") ? value["content"] : value;
  return text.is_string() ? text.get<std::string>() : std::string();
}

std::string tokenizer_class(const Json& config) {
  const std::string named = replace_all(token_text(config.value("tokenizer_class", Json())), "Fast", "");
  return std::string(tokenizer_class_of(token_text(config.value("model_type", Json()))).value_or(named));
}

Json split_into_bytes(std::string_view pattern, bool add_prefix_space) {
  const Json words = {
      {"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}};
  const Json bytes = {
      {"type", "ByteLevel"}, {"add_prefix_space", add_prefix_space}, {"trim_offsets", true}, {"use_regex", false}};
  return {{"type", "Sequence"}, {"pretokenizers", Json::array({words, bytes})}};
}

Json tokenizer_settings(const Json& description, const Json& config) {
  Json settings = steps_of_class(description, config);
  settings["added_tokens"] = added_tokens(description, config);
  settings["split_special_tokens"] = flag(config, "split_special_tokens", false);
  settings["lowercase"] = flag(config, "lowercase", false);
  return settings;
}

}  // namespace nibble
