#include "support/files.h"

#include <cstdlib>
#include <fstream>
#include <string>

#include "base/error.h"

namespace nibble::testing {

std::filesystem::path data_folder() {
  const char* moved = std::getenv("NIBBLE_TEST_DATA");
  return moved != nullptr ? moved : NIBBLE_TEST_DATA;
}

TempFolder::TempFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "nibble-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) fail("cannot create {}", pattern);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TempFolder::write(std::string_view name, std::string_view content) const {
  std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << content;
  return file;
}

}  // namespace nibble::testing
