#include "server/api/request/fields.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json_teardown.h"

namespace nibble {
namespace {

constexpr size_t kMaxValues = 1'000'000;

// A tool call's arguments are JSON in a string, and become values too.
size_t count_values(const Json& value, std::string_view key) {
  size_t count = 1;
  if (value.is_structured()) {
    for (auto item = value.begin(); item != value.end(); ++item) {
      count += count_values(*item, value.is_object() ? std::string_view(item.key()) : "");
    }
  } else if (value.is_string() && key == "arguments") {
    JsonScanner scanner;
    for (const char c : value.get_ref<const std::string&>()) {
      if (scanner.is_outside_string(c) && (c == ',' || c == '[' || c == '{')) ++count;
    }
  }
  return count;
}

// Token ids are read once, but any other value may be copied many times on its way through a template.
void check_value_count(const Json& body, std::string_view source) {
  size_t count = 0;
  for (const auto& [key, value] : body.items()) {
    if (key != "prompt" && key != "tokens") count += count_values(value, key);
  }
  if (count > kMaxValues) fail("{} has more than {} values, besides those in 'prompt' or 'tokens'", source, kMaxValues);
}

// A number or a boolean that came in quotes is taken out of them.
Json scalar(const Json& value) {
  constexpr size_t kMaxNumberBytes = 32;
  if (!value.is_string()) return value.is_structured() ? Json() : value;
  const auto& text = value.get_ref<const std::string&>();
  if (text == "True" || text == "False") return text == "True";
  return text.size() <= kMaxNumberBytes ? Json::parse(text, nullptr, false) : Json();
}

std::optional<int> as_integer(const Json& value, int low, int high) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number < low || number > high || number != std::floor(number)) return std::nullopt;
  return static_cast<int>(number);
}

// Never the text itself, which could be a prompt.
std::string describe(const Json& value) {
  if (value.is_string()) return "a string";
  if (value.is_structured()) return value.is_array() ? "a list" : "an object";
  return value.dump();
}

}  // namespace

Json parse_body(std::string_view text, std::string_view source) {
  try {
    if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") ||
        text.substr(0, 2).find('\0') != std::string_view::npos) {
      fail("{} is UTF-16; send it as UTF-8", source);
    }
    TornDownJson body{parse_client_json(text, source)};
    if (!body.value.is_object()) fail("{} must be a JSON object, not {}", source, describe(body.value));
    check_value_count(body.value, source);
    return std::move(body.value);
  } catch (const Error& error) {
    throw HttpError::unreadable_body(error.what());
  }
}

bool Fields::has(const char* name) const { return !get(name).is_null(); }

const Json& Fields::get(const char* name) const {
  static const Json kNull;
  const auto found = object_.find(name);
  return found == object_.end() ? kNull : *found;
}

const Json& Fields::list(const char* name) const {
  if (has(name) && !get(name).is_array()) refuse_value(name, "a list");
  return get(name);
}

const Json& Fields::object(const char* name) const {
  if (has(name) && !get(name).is_object()) refuse_value(name, "an object");
  return get(name);
}

std::optional<bool> Fields::flag(const char* name) const {
  if (!has(name)) return std::nullopt;
  const Json value = scalar(get(name));
  if (value.is_boolean()) return value.get<bool>();
  if (const std::optional<int> number = as_integer(value, 0, 1)) return *number == 1;
  refuse_value(name, "true or false");
}

std::optional<int> Fields::integer(const char* name, int low, int high) const {
  if (!has(name)) return std::nullopt;
  if (const std::optional<int> value = as_integer(scalar(get(name)), low, high)) return value;
  refuse_value(name, fmt::format("an integer from {} to {}", low, high));
}

std::optional<int64_t> Fields::integer64(const char* name) const {
  if (scalar(get(name)).is_number_unsigned() && bits(name) > uint64_t{std::numeric_limits<int64_t>::max()}) {
    refuse_value(name, "a signed integer of at most 64 bits");
  }
  return bits(name);
}

std::optional<uint64_t> Fields::bits(const char* name) const {
  if (!has(name)) return std::nullopt;
  const Json value = scalar(get(name));
  if (value.is_number_integer()) return value.get<uint64_t>();
  if (const auto small = as_integer(value, std::numeric_limits<int>::min(), std::numeric_limits<int>::max())) {
    return *small;
  }
  refuse_value(name, "an integer of at most 64 bits");
}

std::optional<float> Fields::number(const char* name, double low, double high) const {
  if (!has(name)) return std::nullopt;
  const Json value = scalar(get(name));
  if (value.is_number() && value.get<double>() >= low && value.get<double>() <= high) return value.get<float>();
  refuse_value(name, fmt::format("a number from {} to {}", low, high));
}

std::optional<std::string> Fields::text(const char* name) const {
  if (!has(name)) return std::nullopt;
  if (!get(name).is_string()) refuse_value(name, "a string");
  return get(name).get<std::string>();
}

std::vector<std::string> Fields::texts(const char* name, size_t max_count, size_t max_bytes) const {
  const Json& value = get(name);
  const auto fits = [&](const Json& item) {
    return item.is_string() && item.get_ref<const std::string&>().size() <= max_bytes;
  };
  if (value.is_object() || value.size() > max_count || !std::all_of(value.begin(), value.end(), fits)) {
    refuse(prefix_ + name, "'{}{}' must be a list of at most {} strings, each of at most {} bytes", prefix_, name,
           max_count, max_bytes);
  }
  std::vector<std::string> result;
  for (const Json& item : value) result.push_back(item.get<std::string>());
  return result;
}

std::vector<int32_t> Fields::tokens(const char* name, int vocab_size) const {
  return read_tokens(list(name), prefix_ + name, vocab_size);
}

void Fields::refuse_value(const char* name, std::string_view expected) const {
  if (!has(name)) refuse(prefix_ + name, "'{}{}' is missing; it must be {}", prefix_, name, expected);
  refuse(prefix_ + name, "'{}{}' must be {}, not {}", prefix_, name, expected, describe(get(name)));
}

std::vector<int32_t> read_tokens(const Json& list, const std::string& field, int vocab_size) {
  std::vector<int32_t> tokens;
  tokens.reserve(list.size());
  for (const Json& item : list) {
    const std::optional<int> token = as_integer(item, 0, vocab_size - 1);
    if (!token) {
      refuse(field, "'{}' holds {}, but token ids in this vocabulary run from 0 to {}", field, describe(item),
             vocab_size - 1);
    }
    tokens.push_back(*token);
  }
  return tokens;
}

}  // namespace nibble
