#include "checkpoint/tensor_store.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <set>

#include "base/text_file.h"
#include "checkpoint/safetensors.h"

namespace nibble {
namespace {

constexpr std::string_view kSingleFile = "model.safetensors";
constexpr std::string_view kUsualIndex = "model.safetensors.index.json";

uint32_t hash_of(std::string_view name) { return static_cast<uint32_t>(std::hash<std::string_view>()(name)); }

std::vector<std::string> list_folder(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    std::string name = entry->path().filename().string();
    if (!name.starts_with('.')) names.push_back(std::move(name));  // macOS leaves a "._" twin beside each file
  }
  if (error) fail("cannot list {}: {}", folder.string(), error.message());
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> ending_with(std::vector<std::string> names, std::string_view suffix) {
  std::erase_if(names, [&](const std::string& name) { return !name.ends_with(suffix); });
  return names;
}

// Mistral's own format repeats the weights under other names, and an adapter is no model.
std::vector<std::string> without_other_formats(std::vector<std::string> names) {
  std::erase_if(
      names, [](const std::string& name) { return name.starts_with("consolidated") || name.starts_with("adapter_"); });
  return names;
}

[[noreturn]] void refuse_folder(const std::filesystem::path& folder, const std::vector<std::string>& names) {
  if (const auto found = ending_with(names, ".gguf"); !found.empty()) {
    fail("{} has {} and no safetensors files. nibble does not read GGUF: use the checkpoint that it was made from",
         folder.string(), found.front());
  }
  for (const std::string_view suffix : {".bin", ".pt", ".pth", ".ckpt"}) {
    if (const auto found = ending_with(names, suffix); !found.empty()) {
      fail(
          "{} has {} and no safetensors files. Pickle files can run code, so nibble does not read them: convert the "
          "weights to safetensors",
          folder.string(), found.front());
    }
  }
  fail("{} has no weights: expected model.safetensors, or shards with an index", folder.string());
}

}  // namespace

TensorStore::TensorStore(const std::filesystem::path& folder, Findings& findings) {
  std::vector<std::string> files;
  findings.attempt([&] { files = choose_files(folder); });
  for (const std::string& file : files) findings.attempt([&] { open_shard(folder, file); });
  index_tensors(findings);
}

std::vector<std::string> TensorStore::choose_files(const std::filesystem::path& folder) {
  const std::vector<std::string> names = list_folder(folder);
  const auto has = [&](std::string_view name) { return std::ranges::binary_search(names, name); };
  const auto indexes = without_other_formats(ending_with(names, ".safetensors.index.json"));
  if (!indexes.empty()) {
    index_name_ = has(kUsualIndex) ? kUsualIndex : indexes.front();
    promised_ = parse_shard_index(read_text_file(folder / index_name_), index_name_);
    std::set<std::string_view> listed;
    for (const auto& [tensor, file] : promised_) listed.insert(file);
    if (listed.empty()) fail("{} lists no tensors", index_name_);
    // Exporters that write one file often copy the original model's index along with its other files.
    if (listed.contains(kSingleFile) || !has(kSingleFile)) return {listed.begin(), listed.end()};
    promised_.clear();
  }
  if (has(kSingleFile)) return {std::string(kSingleFile)};
  std::vector<std::string> files = without_other_formats(ending_with(names, ".safetensors"));
  if (files.empty()) refuse_folder(folder, names);
  return files;
}

void TensorStore::open_shard(const std::filesystem::path& folder, const std::string& file) {
  std::error_code ignored;
  if (!promised_.empty() && !std::filesystem::exists(folder / file, ignored)) {
    fail("{} is missing, though {} lists it. The download is incomplete", file, index_name_);
  }
  const Shard& shard = shards_.emplace_back(folder, file);
  std::ranges::move(parse_safetensors(shard.content.bytes(), shard.name), std::back_inserter(tensors_));
}

size_t TensorStore::slot_of(std::string_view name, uint32_t hash) const {
  for (size_t at = hash;; ++at) {
    at &= slots_.size() - 1;
    const Slot& slot = slots_[at];
    if (slot.tensor < 0 || (slot.hash == hash && tensors_[slot.tensor].name == name)) return at;
  }
}

void TensorStore::index_tensors(Findings& findings) {
  slots_.resize(std::bit_ceil(2 * tensors_.size() + 1));
  for (int32_t index = 0; index < std::ssize(tensors_); ++index) {
    const Tensor& tensor = tensors_[index];
    const uint32_t hash = hash_of(tensor.name);
    Slot& slot = slots_[slot_of(tensor.name, hash)];
    if (slot.tensor < 0) {
      slot = {hash, index};
    } else {
      findings.problems.add(fmt::format("{} is stored twice, in {} and in {}. Remove the file that does not belong",
                                        tensor.name, tensors_[slot.tensor].file, tensor.file),
                            "stored twice");
    }
  }
  std::erase_if(promised_, [&](const auto& promise) { return find(promise.first) != nullptr; });
  promised_.shrink_to_fit();
  std::ranges::sort(promised_);
}

const Tensor* TensorStore::find(std::string_view name) const {
  const int32_t index = slots_[slot_of(name, hash_of(name))].tensor;
  return index < 0 ? nullptr : &tensors_[index];
}

std::string TensorStore::explain_absence(std::string_view name) const {
  const auto found = std::ranges::lower_bound(promised_, name, {},
                                              [](const auto& promise) -> std::string_view { return promise.first; });
  if (found == promised_.end() || found->first != name) return "";
  return fmt::format("{} places it in {}, which lacks it. ", index_name_, found->second);
}

}  // namespace nibble
