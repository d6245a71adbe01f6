#include "models/sentence_transformers.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/os/text_file.h"
#include "checkpoint/config.h"

namespace nibble {
namespace {

constexpr const char* kKnownPoolings =
    "nibble pools in one way only: by the first token, the last, the mean or the maximum";

// Older files have a flag for each way.
constexpr auto kPoolingFlags = std::to_array<std::pair<std::string_view, Pooling>>({
    {"pooling_mode_cls_token", Pooling::first},
    {"pooling_mode_lasttoken", Pooling::last},
    {"pooling_mode_mean_tokens", Pooling::mean},
    {"pooling_mode_max_tokens", Pooling::max},
});

// The library has moved its classes from package to package.
std::string class_name(const Config& path) { return path.text().substr(path.text().rfind('.') + 1); }

std::vector<Config> list_modules(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "modules.json";
  if (!std::filesystem::exists(file)) return {};
  // A Config's root is an object, and this file's a list.
  return Config::parse(Json{{"modules", read_json_file(file)}}.dump(), "modules.json")["modules"].items();
}

Config module_config(const std::filesystem::path& folder, const Config& module) {
  const std::filesystem::path file = std::filesystem::path(module["path"].text()) / "config.json";
  if (file.is_absolute() || std::ranges::count(file, "..") != 0) {
    module["path"].refuse("it must lie within the checkpoint");
  }
  return Config::parse(read_text_file(folder / file), printable(file.string()));
}

Pooling pooling_of(const Config& config) {
  if (const Config mode = config["pooling_mode"]) {
    if (mode.items().size() != 1) mode.refuse(kKnownPoolings);
    return read_pooling(mode.items().front());
  }
  std::optional<Pooling> found;
  for (const auto& [key, value] : config.members()) {
    if (!key.starts_with("pooling_mode_") || !value.flag_or(false)) continue;
    const auto* known = std::ranges::find(kPoolingFlags, key, &decltype(kPoolingFlags)::value_type::first);
    if (found || known == kPoolingFlags.end()) value.refuse(kKnownPoolings);
    found = known->second;
  }
  return found.value_or(Pooling::mean);
}

int token_id(const Config& value) {
  if (value.integer() < 0 || value.integer() > Config::kMaxSize) value.refuse("that is no token id");
  return static_cast<int>(value.integer());
}

void read_module(const std::filesystem::path& folder, const Config& module, SentenceTransformer& found) {
  const std::string name = class_name(module["type"]);
  if (name == "Transformer") {
    if (!module["path"].text_or("").empty()) module["path"].refuse("nibble reads the model only from the top folder");
  } else if (name == "Pooling") {
    const Config config = module_config(folder, module);
    found.pooling = pooling_of(config);
    if (!found.prompt.empty() && !config["include_prompt"].flag_or(true)) {
      config["include_prompt"].refuse("nibble pools the default prompt's tokens too");
    }
  } else if (name == "Normalize") {
    found.normalizes = true;
  } else if (name == "LogitScore") {
    const Config config = module_config(folder, module);
    if (config["false_token_id"]) found.label_tokens.push_back(token_id(config["false_token_id"]));
    found.label_tokens.push_back(token_id(config["true_token_id"]));
  } else {
    module["type"].refuse("nibble implements only the modules Transformer, Pooling, Normalize and LogitScore");
  }
}

std::optional<bool> is_sigmoid(const Config& function) {
  if (!function) return std::nullopt;
  const std::string name = class_name(function);
  if (name != "Sigmoid" && name != "Identity") function.refuse("nibble implements only Sigmoid and Identity");
  return name == "Sigmoid";
}

// Newer files leave it to the tokenizer, whose way of saying "no limit" is 1e30.
int64_t max_tokens(const Config& transformer, const Config& tokenizer) {
  if (transformer["max_seq_length"]) return transformer["max_seq_length"].size();
  const double limit = tokenizer["model_max_length"].number_or(0);
  return limit >= 1 && limit <= Config::kMaxSize ? static_cast<int64_t>(limit) : 0;
}

}  // namespace

Pooling read_pooling(const Config& name) {
  const std::string word = name.lowercase_or("");
  if (word == "cls") return Pooling::first;
  if (word == "last" || word == "lasttoken") return Pooling::last;
  if (word == "mean") return Pooling::mean;
  if (word == "max") return Pooling::max;
  name.refuse(kKnownPoolings);
}

SentenceTransformer read_sentence_transformer(const std::filesystem::path& folder, const Config& model) {
  const Config whole = Config::read(folder / "config_sentence_transformers.json");
  const Config transformer = Config::read(folder / "sentence_bert_config.json");
  SentenceTransformer found{
      .sigmoid = is_sigmoid(whole["activation_fn"]
                                .or_else(model["sentence_transformers"]["activation_fn"])
                                .or_else(model["sbert_ce_default_activation_function"])),
      .max_tokens = max_tokens(transformer, Config::read(folder / "tokenizer_config.json")),
      .dimensions = whole["truncate_dim"].size_or(0),
      .adds_generation_prompt =
          transformer["processing_kwargs"]["chat_template"]["add_generation_prompt"].flag_or(false)};
  if (const Config name = whole["default_prompt_name"]) found.prompt = whole["prompts"][name.text()].text();
  for (const Config& module : list_modules(folder)) read_module(folder, module, found);
  return found;
}

}  // namespace nibble
