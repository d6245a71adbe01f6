#pragma once

#include <filesystem>
#include <string_view>

namespace nibble::testing {

// tests/data, or the folder that the NIBBLE_TEST_DATA variable names when the tests run on another machine.
std::filesystem::path data_folder();

inline std::filesystem::path tiny_model() { return data_folder() / "checkpoints/plain-llama"; }

class TempFolder {
 public:
  TempFolder();
  ~TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path write(std::string_view name, std::string_view content) const;

 private:
  std::filesystem::path path_;
};

}  // namespace nibble::testing
