#include "checkpoint/weight_files.h"

#include <algorithm>
#include <iterator>
#include <regex>

#include "base/error.h"
#include "base/os/text_file.h"
#include "base/strings.h"

namespace nibble {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kUsualIndex = "model.safetensors.index.json";

// Mistral's own format repeats the weights under other names, an adapter is no model, and macOS leaves a "._" twin
// beside each file.
std::vector<std::string> candidates(const FileNames& available, std::string_view suffix) {
  std::vector<std::string> names;
  std::ranges::copy_if(available, std::back_inserter(names), [&](const std::string& name) {
    return name.ends_with(suffix) && !contains(name, "/") && !name.starts_with("consolidated") &&
           !name.starts_with("adapter_") && !name.starts_with('.');
  });
  return names;
}

std::string first_with(const FileNames& available, std::string_view suffix) {
  const auto found = std::ranges::find_if(
      available, [&](const std::string& name) { return name.ends_with(suffix) && !name.starts_with('.'); });
  return found == available.end() ? "" : printable(*found);
}

[[noreturn]] void refuse_mistral_layout(const std::string& model) {
  fail(
      "{} is in Mistral's own layout (params.json and consolidated.safetensors), which nibble does not read. Choose a "
      "repository in transformers' layout, which has config.json and model.safetensors or its shards",
      model);
}

// With no index, names such as model-00002-of-00005.safetensors still show what is missing.
void require_whole_series(const std::vector<std::string>& shards) {
  static const std::regex kNumbered(R"((.*-)\d{5}(-of-(\d{5})\.safetensors))");
  std::smatch parts;
  if (shards.empty() || !std::regex_match(shards.front(), parts, kNumbered)) return;
  const int count = std::stoi(parts[3]);
  if (std::ssize(shards) >= count) return;
  for (int number = 1; number <= count; ++number) {
    const std::string name = fmt::format("{}{:05}{}", parts.str(1), number, parts.str(2));
    if (std::ranges::count(shards, name) == 0) fail("{} is missing. The download is incomplete", printable(name));
  }
}

}  // namespace

std::string index_file(const FileNames& available) {
  if (available.contains(kUsualIndex)) return kUsualIndex;
  const std::vector<std::string> others = candidates(available, ".safetensors.index.json");
  return others.empty() ? "" : others.front();
}

FileNames list_folder(const std::filesystem::path& folder) {
  FileNames names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  if (error) fail("cannot list {}: {}", folder.string(), error.message());
  return names;
}

bool holds_only_adapter(const FileNames& available) {
  return available.contains(kAdapterConfig) && candidates(available, ".safetensors").empty();
}

void refuse_other_layouts(const std::string& model, const FileNames& available) {
  if (available.contains("params.json") && !available.contains("config.json") &&
      !first_with(available, ".safetensors").empty()) {
    refuse_mistral_layout(model);
  }
  if (!candidates(available, ".safetensors").empty()) return;
  if (const std::string file = first_with(available, ".gguf"); !file.empty()) {
    fail("{} has {} in place of model.safetensors. nibble does not read GGUF: use the checkpoint that it was made from",
         model, file);
  }
  if (holds_only_adapter(available)) {
    fail("{} is an adapter, not a whole model. Serve its base, with --lora-modules NAME=THIS", model);
  }
}

void require_weights(const std::string& model, const FileNames& available) {
  refuse_other_layouts(model, available);
  if (!candidates(available, ".safetensors").empty() || !index_file(available).empty()) return;
  const bool in_subfolder = contains(first_with(available, ".safetensors"), "/");
  for (const std::string_view suffix : {".bin", ".pt", ".pth", ".ckpt"}) {
    if (const std::string file = first_with(available, suffix); !file.empty() && !in_subfolder) {
      fail(
          "{} has {} in place of model.safetensors. Pickle files can run code, so nibble does not read them: convert "
          "the weights to safetensors, or choose a repository or a --revision that has them",
          model, file);
    }
  }
  if (first_with(available, ".safetensors").starts_with("consolidated")) refuse_mistral_layout(model);
  fail(
      "{} has no weights: expected model.safetensors, or shards with an index, at its top level. If they are on "
      "another branch of a Hub repository, name it with --revision",
      model);
}

void require_adapter(const std::string& adapter, const FileNames& available) {
  if (!available.contains(kAdapterWeights) && available.contains("adapter_model.bin")) {
    fail(
        "{} has adapter_model.bin in place of {}. Pickle files can run code, so nibble does not read them: have PEFT "
        "save the adapter again",
        printable(adapter), kAdapterWeights);
  }
  for (const char* file : {kAdapterConfig, kAdapterWeights}) {
    if (!available.contains(file)) fail("{} has no {}, so it is not a PEFT adapter", printable(adapter), file);
  }
}

WeightFiles choose_weight_files(const FileNames& available, const std::filesystem::path& folder) {
  const bool single = available.contains(kSingleFile);
  if (const std::string index = index_file(available); !index.empty()) {
    ShardIndex shard_of_tensor = parse_shard_index(read_text_file(folder / index), index);
    std::set<std::string_view> listed;
    for (const auto& [tensor, shard] : shard_of_tensor) listed.insert(shard);
    if (listed.empty()) fail("{} lists no tensors", index);
    // Exporters that write one file often copy the original model's index along with its other files.
    if (!single || listed.contains(kSingleFile)) {
      return {{listed.begin(), listed.end()}, index, std::move(shard_of_tensor)};
    }
  }
  WeightFiles files{single ? std::vector<std::string>{kSingleFile} : candidates(available, ".safetensors")};
  require_whole_series(files.shards);
  return files;
}

}  // namespace nibble
