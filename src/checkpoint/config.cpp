#include "checkpoint/config.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/os/text_file.h"
#include "base/strings.h"

namespace nibble {

namespace {

// Unlike a JSON merge patch, it keeps a null, which often means something other than the default.
void merge(Json& target, const Json& overrides) {
  if (!target.is_object() || !overrides.is_object()) {
    target = overrides;
    return;
  }
  for (const auto& [key, value] : overrides.get_ref<const Json::object_t&>()) merge(target[key], value);
}

}  // namespace

struct Config::Document {
  Json root;
  std::string source;
};

Config::Config(std::shared_ptr<const Document> document, const Json* value, std::string path)
    : document_(std::move(document)), value_(value), path_(std::move(path)) {}

Config Config::of(Json root, std::string source) {
  if (!root.is_object()) fail("{} holds a JSON {}, but must hold an object", source, root.type_name());
  auto document = std::make_shared<Document>();
  document->root = std::move(root);
  document->source = std::move(source);
  return {document, &document->root, ""};
}

Config Config::parse(std::string_view text, std::string source) {
  Json root = parse_python_json(text, source);
  return of(std::move(root), std::move(source));
}

Config Config::read(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::exists(std::filesystem::symlink_status(path, ignored))) return {};
  return parse(read_text_file(path), path.filename().string());
}

Config Config::overlaid(const Config& overrides, const std::string& inner) const {
  if (!overrides.is_object() || !is_object()) return *this;
  Json merged = *value_;
  for (const auto& [key, value] : overrides.value_->get_ref<const Json::object_t&>()) {
    if (key != inner && (*this)[inner].is_object()) merge(merged[inner][key], value);
  }
  merge(merged, *overrides.value_);
  return of(std::move(merged), document_->source);
}

Config Config::filled_from(const Config& other) const {
  Json merged = *value_;
  for (const auto& [key, member] : other.members()) {
    if (!merged.contains(key)) merged[key] = *member.value_;
  }
  Config result = of(std::move(merged), document_->source);
  result.path_ = path_;
  return result;
}

Config::operator bool() const { return value_ != nullptr && !value_->is_null(); }
bool Config::is_null() const { return value_ != nullptr && value_->is_null(); }
bool Config::is_object() const { return value_ != nullptr && value_->is_object(); }
bool Config::is_list() const { return value_ != nullptr && value_->is_array(); }
bool Config::is_text() const { return value_ != nullptr && value_->is_string(); }
bool Config::is_number() const { return value_ != nullptr && value_->is_number(); }

Config Config::operator[](std::string_view key) const {
  if (*this && !is_object()) refuse("it must be an object");
  const Json* member = nullptr;
  if (is_object()) {
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return {document_, member, path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key)};
}

Config Config::any_of(std::initializer_list<std::string_view> keys) const {
  for (const std::string_view key : keys) {
    if (Config member = (*this)[key]) return member;
  }
  return (*this)[*keys.begin()];
}

std::vector<Config> Config::items() const {
  if (!*this) return {};
  if (!is_list()) return {*this};
  std::vector<Config> items;
  items.reserve(value_->size());
  for (const Json& item : *value_) items.push_back({document_, &item, fmt::format("{}[{}]", path_, items.size())});
  return items;
}

std::vector<std::pair<std::string, Config>> Config::members() const {
  if (!*this) return {};
  if (!is_object()) refuse("it must be an object");
  std::vector<std::pair<std::string, Config>> members;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    members.emplace_back(key, Config(document_, &value, path_.empty() ? key : fmt::format("{}.{}", path_, key)));
  }
  return members;
}

int64_t Config::integer() const {
  const double value = is_number() ? value_->get<double>() : 0.5;
  if (value != std::floor(value) || std::fabs(value) > 0x1p53) refuse("it must be a whole number");
  return static_cast<int64_t>(value);
}

int Config::size() const {
  const int64_t value = integer();
  if (value < 1 || value > kMaxSize) refuse(fmt::format("it must be from 1 to {}", kMaxSize));
  return static_cast<int>(value);
}

double Config::number() const {
  if (!is_number() || std::fabs(value_->get<double>()) > 1e30) refuse("it must be a finite number");
  return value_->get<double>();
}

double Config::positive() const {
  if (number() < 1e-30) refuse("it must be above 0");
  return number();
}

bool Config::flag() const {
  if (is_number()) return number() != 0;
  if (value_ == nullptr || !value_->is_boolean()) refuse("it must be true or false");
  return value_->get<bool>();
}

std::string Config::text() const {
  if (!is_text()) refuse("it must be a string");
  return value_->get<std::string>();
}

std::string Config::lowercase_or(std::string_view fallback) const { return lower_case(text_or(fallback)); }

uint64_t Config::digest() const { return value_ == nullptr ? 0 : std::hash<std::string>()(value_->dump()); }

std::string Config::where() const {
  return document_ ? fmt::format("{}: {}", document_->source, printable(path_)) : printable(path_);
}

std::string Config::json() const { return value_ == nullptr ? "missing" : printable(value_->dump(), 80); }

void Config::refuse(std::string_view reason) const { fail("{} is {}, but {}", where(), json(), reason); }

}  // namespace nibble
