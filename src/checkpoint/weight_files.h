#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

// Which of a model's files hold its weights. The same rules choose what is downloaded and what is opened.
namespace nibble {

using FileNames = std::set<std::string>;

inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr const char* kAdapterWeights = "adapter_model.safetensors";

struct WeightFiles {
  std::vector<std::string> shards;  // those that an index lists may be missing
  std::string index;                // empty unless it lists the shards
  ShardIndex shard_of_tensor;
};

// Empty if there is none.
std::string index_file(const FileNames& available);

FileNames list_folder(const std::filesystem::path& folder);

bool holds_only_adapter(const FileNames& available);

// Throws if `model` is GGUF, an adapter or in Mistral's layout, which all rightly lack a config.json.
void refuse_other_layouts(const std::string& model, const FileNames& available);

// Throws, saying what `model` holds instead, unless it has safetensors.
void require_weights(const std::string& model, const FileNames& available);

// Likewise, unless it has both files of a PEFT adapter.
void require_adapter(const std::string& adapter, const FileNames& available);

// Any index must be in `folder`.
WeightFiles choose_weight_files(const FileNames& available, const std::filesystem::path& folder);

}  // namespace nibble
