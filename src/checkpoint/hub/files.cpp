#include "checkpoint/hub/files.h"

#include <algorithm>
#include <array>
#include <iterator>

#include "base/error.h"

namespace nibble::hub {
namespace {

using namespace std::string_view_literals;

constexpr std::array kConfigs = {"config.json"sv,
                                 "generation_config.json"sv,
                                 "quantize_config.json"sv,
                                 "quantization_config.json"sv,
                                 "quant_config.json"sv,
                                 "hf_quant_config.json"sv,
                                 "tokenizer_config.json"sv,
                                 "special_tokens_map.json"sv,
                                 "added_tokens.json"sv,
                                 "chat_template.jinja"sv,
                                 "chat_template.json"sv,
                                 "preprocessor_config.json"sv,
                                 "processor_config.json"sv,
                                 "modules.json"sv,
                                 "sentence_bert_config.json"sv,
                                 "config_sentence_transformers.json"sv};
constexpr std::array kOlderVocabularies = {"tokenizer.model"sv, "vocab.json"sv, "merges.txt"sv};

template <class Predicate>
std::vector<std::string> select(const FileNames& available, const Predicate& wanted) {
  std::vector<std::string> names;
  std::ranges::copy_if(available, std::back_inserter(names), wanted);
  return names;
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
           (name.starts_with("additional_chat_templates/") && name.ends_with(".jinja")) ||
           name.ends_with("_Pooling/config.json") || name.ends_with("_LogitScore/config.json");
  });
}

std::string tokenizer_file(const FileNames& available) {
  for (const char* name : {"tokenizer.json", "tiktoken.model"}) {
    if (available.contains(name)) return name;
  }
  return "";
}

std::vector<std::string> vocabulary_files(const FileNames& available) {
  if (const std::string name = tokenizer_file(available); !name.empty()) return {name};
  return select(available, [](const std::string& name) { return std::ranges::count(kOlderVocabularies, name) > 0; });
}

std::vector<std::string> companion_files(const FileNames& available) {
  return select(available, [](const std::string& name) {
    return name.find('/') == std::string::npos &&
           (name.starts_with("LICEN") || name.starts_with("NOTICE") || name.ends_with(".md") || name.ends_with(".py") ||
            name.ends_with("processor_config.json") || std::ranges::count(kOlderVocabularies, name) > 0);
  });
}

std::vector<std::string> served_files(const FileNames& available) {
  std::vector<std::string> names =
      select(available, [](const std::string& name) { return name.ends_with(".safetensors"); });
  std::ranges::copy(config_files(available), std::back_inserter(names));
  std::ranges::copy(vocabulary_files(available), std::back_inserter(names));
  return names;
}

void require_servable(const std::string& model, const FileNames& available) {
  require_weights(model, available);
  if (!available.contains("config.json")) fail("{} has no config.json, so it is not a transformers checkpoint", model);
}

std::vector<std::string> weight_files(const std::string& model, const FileNames& available,
                                      const std::filesystem::path& folder) {
  const WeightFiles files = choose_weight_files(available, folder);
  for (const std::string& shard : files.shards) {
    if (available.contains(shard)) continue;
    fail("{} of {} names {}, which is missing. The upload or the download is incomplete", printable(files.index), model,
         printable(shard));
  }
  return files.shards;
}

}  // namespace nibble::hub
