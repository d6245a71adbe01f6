#include "checkpoint/tensor_store.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <unordered_map>
#include <utility>

#include "checkpoint/weight_files.h"

namespace nibble {
namespace {

uint32_t hash_of(std::string_view name) { return static_cast<uint32_t>(std::hash<std::string_view>()(name)); }

}  // namespace

TensorStore::TensorStore(const std::filesystem::path& folder, Findings& findings) {
  WeightFiles files;
  findings.attempt([&] {
    const FileNames names = list_folder(folder);
    require_weights(folder, names);
    files = choose_weight_files(names, folder);
  });
  index_name_ = files.index;
  for (const std::string& file : files.shards) findings.attempt([&] { open_shard(folder, file); });
  index_tensors(files.shard_of_tensor, findings);

  absentees_ = std::move(files.shard_of_tensor);
  std::erase_if(absentees_, [&](const auto& entry) { return find(entry.first) != nullptr; });
  absentees_.shrink_to_fit();
  std::ranges::sort(absentees_);
}

void TensorStore::open_shard(const std::filesystem::path& folder, const std::string& file) {
  std::error_code ignored;
  if (!index_name_.empty() && !std::filesystem::exists(folder / file, ignored)) {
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

void TensorStore::index_tensors(const ShardIndex& shard_of_tensor, Findings& findings) {
  slots_.resize(std::bit_ceil(2 * tensors_.size() + 1));
  std::vector<Tensor> stored = std::exchange(tensors_, {});
  std::vector<Tensor> copies;
  tensors_.reserve(stored.size());
  for (Tensor& tensor : stored) {
    const uint32_t hash = hash_of(tensor.name);
    Slot& slot = slots_[slot_of(tensor.name, hash)];
    const bool is_new = slot.tensor < 0;
    if (is_new) slot = {hash, static_cast<int32_t>(tensors_.size())};
    (is_new ? tensors_ : copies).push_back(std::move(tensor));
  }
  if (copies.empty()) return;

  // A shard that was patched in leaves stale copies in the others, and the index says which one counts.
  const std::unordered_map<std::string_view, std::string_view> listed(shard_of_tensor.begin(), shard_of_tensor.end());
  const auto is_listed = [&](const Tensor& tensor) {
    const auto entry = listed.find(tensor.name);
    return entry != listed.end() && entry->second == tensor.file;
  };
  for (Tensor& copy : copies) {
    if (is_listed(copy)) std::swap(copy, tensors_[slots_[slot_of(copy.name, hash_of(copy.name))].tensor]);
  }
  for (const Tensor& copy : copies) {
    const Tensor& kept = *find(copy.name);
    const std::string twice = fmt::format("{} is stored twice, in {} and in {}", copy.name, kept.file, copy.file);
    if (is_listed(kept)) {
      findings.notes.add(fmt::format("{}. {} chooses the first", twice, index_name_), "stored twice");
    } else {
      findings.problems.add(twice + ". Remove the file that does not belong", "stored twice");
    }
  }
}

const Tensor* TensorStore::find(std::string_view name) const {
  const int32_t index = slots_[slot_of(name, hash_of(name))].tensor;
  return index < 0 ? nullptr : &tensors_[index];
}

std::string TensorStore::explain_absence(std::string_view name) const {
  const auto found =
      std::ranges::lower_bound(absentees_, name, {}, [](const auto& entry) -> std::string_view { return entry.first; });
  if (found == absentees_.end() || found->first != name) return "";
  return fmt::format("{} places it in {}, which lacks it. The export or the download is incomplete", index_name_,
                     found->second);
}

}  // namespace nibble
