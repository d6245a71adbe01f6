#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/tensor.h"

namespace nibble {

inline constexpr size_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
inline constexpr size_t kMaxTensorAxes = 8;
inline constexpr size_t kMaxTensorNameBytes = 1024;

// Reads and checks a file's header; the values stay untouched. The tensors point into `content` and `file`.
std::vector<Tensor> parse_safetensors(std::span<const std::byte> content, std::string_view file);

// Each tensor's name with its shard, from a model.safetensors.index.json.
using ShardIndex = std::vector<std::pair<std::string, std::string>>;
ShardIndex parse_shard_index(std::string_view text, std::string_view file);

}  // namespace nibble
