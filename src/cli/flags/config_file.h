#pragma once

#include <optional>
#include <string>
#include <vector>

namespace nibble {

inline constexpr int kMaxConfigFileNodes = 100'000;  // with aliases expanded

struct FileSetting {
  std::string key;
  std::vector<std::string> values;  // a list gives several, and a map gives one that is JSON
  std::optional<bool> truth;        // if the value reads as true or false
};

// The settings of a --config file in YAML. A null has no values.
std::vector<FileSetting> read_config_file(const std::string& path);

}  // namespace nibble
