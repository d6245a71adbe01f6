#include "checkpoint/hub/files.h"

#include <simdjson.h>

#include <algorithm>
#include <array>
#include <iterator>

#include "base/error.h"
#include "base/text_file.h"

namespace nibble::hub {
namespace {

using namespace std::string_view_literals;

constexpr std::array kConfigs = {
    "config.json"sv,       "generation_config.json"sv, "quantize_config.json"sv,  "quantization_config.json"sv,
    "quant_config.json"sv, "hf_quant_config.json"sv,   "tokenizer_config.json"sv, "special_tokens_map.json"sv,
    "added_tokens.json"sv, "chat_template.jinja"sv,    "chat_template.json"sv};
constexpr std::array kOlderVocabularies = {"tokenizer.model"sv, "vocab.json"sv, "merges.txt"sv};
constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kUsualIndex = "model.safetensors.index.json";

template <class Predicate>
std::vector<std::string> select(const FileNames& available, const Predicate& wanted) {
  std::vector<std::string> names;
  std::ranges::copy_if(available, std::back_inserter(names), wanted);
  return names;
}

// Mistral's repositories hold the weights twice, once as "consolidated" under other tensor names.
std::vector<std::string> top_level(const FileNames& available, std::string_view suffix) {
  return select(available, [&](const std::string& name) {
    return name.ends_with(suffix) && name.find('/') == std::string::npos && !name.starts_with("consolidated") &&
           !name.starts_with("adapter_");
  });
}

// Empty if there is none.
std::string index_file(const FileNames& available) {
  if (available.contains(kUsualIndex)) return kUsualIndex;
  const std::vector<std::string> others = top_level(available, ".safetensors.index.json");
  return others.empty() ? "" : others.front();
}

FileNames shards_in_index(const std::filesystem::path& file, const std::string& source) {
  const std::string text = read_text_file(file);
  FileNames shards;
  try {
    simdjson::dom::parser parser;
    for (const auto entry : simdjson::dom::object(parser.parse(text)["weight_map"])) {
      shards.emplace(std::string_view(entry.value));
    }
  } catch (const simdjson::simdjson_error& error) {
    fail("{} does not map tensors to files under \"weight_map\": {}", source, error.what());
  }
  return shards;
}

}  // namespace

bool stays_inside(std::string_view path) {
  if (std::ranges::any_of(path, [](unsigned char letter) { return letter < 0x20 || letter == '\\'; })) return false;
  const std::string parts = fmt::format("/{}/", path);
  return std::ranges::none_of(std::array{"//", "/./", "/../"},
                              [&](const char* part) { return parts.find(part) != std::string::npos; });
}

std::vector<std::string> config_files(const FileNames& available) {
  const std::string index = index_file(available);
  return select(available, [&](const std::string& name) {
    return std::ranges::count(kConfigs, name) > 0 || (!index.empty() && name == index) ||
           (name.starts_with("additional_chat_templates/") && name.ends_with(".jinja"));
  });
}

std::vector<std::string> vocabulary_files(const FileNames& available) {
  if (available.contains("tokenizer.json")) return {"tokenizer.json"};
  return select(available, [](const std::string& name) { return std::ranges::count(kOlderVocabularies, name) > 0; });
}

void require_servable(const std::string& model, const FileNames& available) {
  const auto holds = [&](std::string_view suffix) {
    return std::ranges::any_of(available, [&](const std::string& name) { return name.ends_with(suffix); });
  };
  if (top_level(available, ".safetensors").empty() && index_file(available).empty()) {
    if (holds(".gguf")) {
      fail("{} holds GGUF files, which nibble does not read. Choose a repository of this model in safetensors", model);
    }
    if (available.contains("adapter_config.json")) {
      fail("{} is an adapter, not a whole model. Merge it into its base model and serve the result", model);
    }
    if (!holds(".safetensors") && (holds(".bin") || holds(".pt") || holds(".pth"))) {
      fail(
          "{} holds its weights only as PyTorch pickles, which can run code and which nibble does not read. Choose a "
          "repository or a --revision with safetensors",
          model);
    }
    fail(
        "{} has no model.safetensors or shards of it at its top level. If the weights are on another branch, name it "
        "with --revision",
        model);
  }
  if (!available.contains("config.json")) fail("{} has no config.json, so it is not a transformers checkpoint", model);
}

std::vector<std::string> weight_files(const std::string& model, const FileNames& available,
                                      const std::filesystem::path& folder) {
  const std::string index = index_file(available);
  const bool single = available.contains(kSingleFile);
  if (index.empty()) return single ? std::vector<std::string>{kSingleFile} : top_level(available, ".safetensors");

  const std::string source = fmt::format("{} of {}", printable(index), model);
  const FileNames shards = shards_in_index(folder / index, source);
  // Quantizers often copy the original's index beside a single file.
  if (single && !shards.contains(kSingleFile)) return {kSingleFile};
  for (const std::string& shard : shards) {
    if (!stays_inside(shard)) fail("{} names '{}', which is outside the model's folder", source, printable(shard));
    if (!available.contains(shard)) {
      fail("{} names {}, which is missing. The upload or the download is incomplete", source, printable(shard));
    }
  }
  return {shards.begin(), shards.end()};
}

}  // namespace nibble::hub
