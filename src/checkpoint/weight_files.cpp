#include "checkpoint/weight_files.h"

#include <algorithm>
#include <iterator>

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

}  // namespace

std::string index_file(const FileNames& available) {
  if (available.contains(kUsualIndex)) return kUsualIndex;
  const std::vector<std::string> others = candidates(available, ".safetensors.index.json");
  return others.empty() ? "" : others.front();
}

void require_weights(const std::string& model, const FileNames& available) {
  if (!candidates(available, ".safetensors").empty() || !index_file(available).empty()) return;
  const auto first_with = [&](std::string_view suffix) {
    const auto found = std::ranges::find_if(
        available, [&](const std::string& name) { return name.ends_with(suffix) && !name.starts_with('.'); });
    return found == available.end() ? "" : printable(*found);
  };
  if (const std::string file = first_with(".gguf"); !file.empty()) {
    fail("{} has {} in place of model.safetensors. nibble does not read GGUF: use the checkpoint that it was made from",
         model, file);
  }
  if (available.contains("adapter_config.json")) {
    fail("{} is an adapter, not a whole model. Merge it into its base model and serve the result", model);
  }
  const bool in_subfolder = contains(first_with(".safetensors"), "/");
  for (const std::string_view suffix : {".bin", ".pt", ".pth", ".ckpt"}) {
    if (const std::string file = first_with(suffix); !file.empty() && !in_subfolder) {
      fail(
          "{} has {} in place of model.safetensors. Pickle files can run code, so nibble does not read them: convert "
          "the weights to safetensors, or choose a repository or a --revision that has them",
          model, file);
    }
  }
  fail(
      "{} has no weights: expected model.safetensors, or shards with an index, at its top level. If they are on "
      "another branch of a Hub repository, name it with --revision",
      model);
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
  return {single ? std::vector<std::string>{kSingleFile} : candidates(available, ".safetensors")};
}

}  // namespace nibble
