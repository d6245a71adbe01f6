#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace nibble::hub {

// A file open for writing, created with its folders if need be. What it held is kept.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }

  // False once another process has moved or removed it.
  bool is_at(const std::filesystem::path& path) const;

  void append(std::string_view bytes);
  void resize(int64_t size);  // growing leaves a hole
  void sync();

  // Takes an exclusive flock, held until this is destroyed. False if another holds it or has removed the file.
  bool try_lock();

 private:
  [[noreturn]] void fail_to_write(int cause) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t size_ = 0;
};

}  // namespace nibble::hub
