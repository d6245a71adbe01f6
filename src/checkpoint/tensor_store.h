#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/findings.h"
#include "base/os/mapped_file.h"
#include "checkpoint/safetensors.h"

namespace nibble {

// The tensors of all the safetensors files in a model's folder. Opening it reads only the headers.
class TensorStore {
 public:
  // Files that are missing or damaged become problems.
  TensorStore(const std::filesystem::path& folder, Findings& findings);

  std::span<const Tensor> tensors() const { return tensors_; }
  const Tensor* find(std::string_view name) const;

  // What the index lists and no file holds, each name with its shard.
  const ShardIndex& absentees() const { return absentees_; }
  // Why a tensor is not there, if the index promised it; else empty.
  std::string explain_absence(std::string_view name) const;

  // Takes the files out of this process's resident memory. They stay readable.
  void evict() const {
    for (const Shard& shard : shards_) MappedFile::evict(shard.content.bytes());
  }

 private:
  struct Shard {
    Shard(const std::filesystem::path& folder, std::string file) : name(std::move(file)), content(folder / name) {}

    std::string name;
    MappedFile content;
  };

  // Of an open hash table. Most lookups are for names that are absent, and std::unordered_map chases pointers for each.
  struct Slot {
    uint32_t hash = 0;
    int32_t tensor = -1;
  };

  // Where the name is, or else the empty slot where it belongs.
  size_t slot_of(std::string_view name, uint32_t hash) const;
  void open_shard(const std::filesystem::path& folder, const std::string& file);
  void index_tensors(const ShardIndex& shard_of_tensor, Findings& findings);

  std::string index_name_;
  ShardIndex absentees_;  // sorted
  std::deque<Shard> shards_;
  std::vector<Tensor> tensors_;
  std::vector<Slot> slots_;
};

}  // namespace nibble
