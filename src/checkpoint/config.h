#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"

namespace nibble {

// A place in a JSON config, which may hold nothing; null counts as nothing. A getter throws an Error that names the
// file and the key when the value is absent or of the wrong kind.
class Config {
 public:
  static constexpr int kMaxSize = 1 << 24;

  Config() = default;
  static Config parse(std::string_view text, std::string source);
  // Holds nothing if there is no such file.
  static Config read(const std::filesystem::path& path);

  // Objects merge key by key, and any other value of `overrides` replaces ours.
  // They also reach the object named `inner`, if there is one.
  Config overlaid(const Config& overrides, const std::string& inner) const;
  // Adds the members of `other` that this object lacks. A null stays null.
  Config filled_from(const Config& other) const;

  explicit operator bool() const;
  bool is_null() const;  // present, but as null
  bool is_object() const;
  bool is_list() const;
  bool is_text() const;
  bool is_number() const;

  Config operator[](std::string_view key) const;
  // The first of several spellings that is present.
  Config any_of(std::initializer_list<std::string_view> keys) const;
  Config or_else(const Config& other) const { return *this || !other ? *this : other; }
  // A lone value is a list of one, and nothing is an empty list.
  std::vector<Config> items() const;
  std::vector<std::pair<std::string, Config>> members() const;

  int64_t integer() const;
  int size() const;  // from 1 to kMaxSize
  double number() const;
  double positive() const;
  bool flag() const;  // a number is true unless it is 0
  std::string text() const;

  int64_t integer_or(int64_t fallback) const { return *this ? integer() : fallback; }
  int size_or(int fallback) const { return *this ? size() : fallback; }
  double number_or(double fallback) const { return *this ? number() : fallback; }
  double positive_or(double fallback) const { return *this ? positive() : fallback; }
  bool flag_or(bool fallback) const { return *this ? flag() : fallback; }
  std::string text_or(std::string_view fallback) const { return *this ? text() : std::string(fallback); }
  std::string lowercase_or(std::string_view fallback) const;

  uint64_t digest() const;
  std::string where() const;  // "config.json: text_config.hidden_size"
  std::string json() const;   // cut short, for messages

  // "<where> is <value>, but <reason>"
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  struct Document;
  Config(std::shared_ptr<const Document> document, const Json* value, std::string path);
  static Config of(Json root, std::string source);

  std::shared_ptr<const Document> document_;
  const Json* value_ = nullptr;
  std::string path_;
};

}  // namespace nibble
