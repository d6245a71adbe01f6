#pragma once

#include <optional>
#include <string>
#include <vector>

namespace nibble {

inline constexpr int kMaxConfigFileNodes = 100'000;  // with aliases expanded
inline constexpr size_t kMaxModels = 256;

struct FileSetting {
  std::string key;
  std::vector<std::string> values;  // a list gives several, and a map gives one that is JSON
  std::optional<bool> truth;        // if the value reads as true or false
};

using FileSettings = std::vector<FileSetting>;

struct ConfigFile {
  FileSettings settings;
  std::vector<FileSettings> models;  // the entries of its `models`, if it has that
};

// A --config file in YAML. A null has no values.
ConfigFile read_config_file(const std::string& path);

}  // namespace nibble
