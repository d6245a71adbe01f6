#include "checkpoint/tensor_store.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "checkpoint/weight_files.h"

namespace nibble {
namespace {

uint32_t hash_of(std::string_view name) { return static_cast<uint32_t>(std::hash<std::string_view>()(name)); }

FileNames list_folder(const std::filesystem::path& folder) {
  FileNames names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  if (error) fail("cannot list {}: {}", folder.string(), error.message());
  return names;
}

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
  index_tensors(findings);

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
}

const Tensor* TensorStore::find(std::string_view name) const {
  const int32_t index = slots_[slot_of(name, hash_of(name))].tensor;
  return index < 0 ? nullptr : &tensors_[index];
}

std::string TensorStore::explain_absence(std::string_view name) const {
  const auto found =
      std::ranges::lower_bound(absentees_, name, {}, [](const auto& entry) -> std::string_view { return entry.first; });
  if (found == absentees_.end() || found->first != name) return "";
  return fmt::format("{} places it in {}, which lacks it. ", index_name_, found->second);
}

}  // namespace nibble
