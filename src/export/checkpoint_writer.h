#pragma once

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/tensor.h"

namespace nibble {

// Throws an Error if `folder` exists, or lies in `source`.
void require_new_folder(const std::filesystem::path& source, const std::filesystem::path& folder);

// Writes a checkpoint's folder, a tensor at a time. Until finish(), it has another name and no config.json, so that
// nothing takes it for a model. Without finish() it is removed.
class CheckpointWriter {
 public:
  // `header_bytes` bounds what all the tensors' entries take.
  CheckpointWriter(const std::filesystem::path& source, const std::filesystem::path& folder, int64_t header_bytes,
                   int64_t shard_bytes);
  ~CheckpointWriter();
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;

  void add(const std::string& name, DType dtype, const std::vector<int64_t>& shape, std::span<const std::byte> bytes);
  template <class Value>
  void add(const std::string& name, DType dtype, const std::vector<int64_t>& shape, const std::vector<Value>& values) {
    add(name, dtype, shape, std::as_bytes(std::span(values)));
  }
  // For a tensor that is written in pieces.
  void begin(const std::string& name, DType dtype, const std::vector<int64_t>& shape, int64_t bytes);
  void append(std::span<const std::byte> bytes);
  // Rounded to bf16, f16, f32, E4M3 or a byte of E8M0.
  void add_floats(const std::string& name, DType dtype, const std::vector<int64_t>& shape,
                  std::span<const float> values);

  // Also copies the source's other files. Gives the bytes of the tensors.
  int64_t finish(const Json& config, const Json& record);

 private:
  std::filesystem::path shard_path(size_t shard) const { return partial_ / (std::to_string(shard) + ".part"); }
  void close_shard();
  void name_shards();
  void copy_other_files() const;
  void write_json(const std::string& name, const Json& document) const;
  void require_written(const std::ostream& file) const;

  std::filesystem::path source_;
  std::filesystem::path folder_;
  std::filesystem::path partial_;
  int64_t header_bytes_;  // that a shard leaves room for, as its tensors are not known ahead
  int64_t shard_bytes_;
  std::vector<std::vector<std::string>> shards_;  // their tensors' names
  int64_t total_bytes_ = 0;
  // Of the open shard.
  std::ofstream file_;
  std::string header_;
  int64_t written_ = 0;
};

}  // namespace nibble
