#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

namespace nibble {

// A whole file, mapped read-only. If it shrinks, reading the lost part ends the process with a message that names it.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return {static_cast<const std::byte*>(data_), size_}; }
  std::string_view text() const { return {static_cast<const char*>(data_), size_}; }

  // Takes a range of some mapped file out of this process's resident memory. It stays readable. A range that lies
  // in no MappedFile is left alone.
  static void evict(std::span<const std::byte> range);

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace nibble
