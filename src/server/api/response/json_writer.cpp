#include "server/api/response/json_writer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.h"

namespace nibble {
namespace {

constexpr size_t kMaxBytesWhileEscaping = 19;  // for each byte: a copy, and six more in a buffer that doubles

}  // namespace

void JsonWriter::value(std::string_view text) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (!std::ranges::all_of(text, is_plain)) {
    const MemoryLease memory(text.size() * kMaxBytesWhileEscaping);
    return item(to_json_text(text));
  }
  item("\"");
  (text_ += text) += "\"";
}

void JsonWriter::real(std::floating_point auto number) {
  if (!std::isfinite(number)) return value(nullptr);
  std::array<char, 32> buffer{};
  const std::string_view digits(buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), number).ptr);
  item(digits);
  // A client would read a whole number as another type.
  if (digits.find_first_of(".e") == std::string_view::npos) text_ += ".0";
}

void JsonWriter::value(double number) { real(number); }

void JsonWriter::value(float number) { real(number); }

void JsonWriter::value(std::span<const int32_t> numbers) {
  list([&] {
    for (const int32_t number : numbers) value(number);
  });
}

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  text_ += ":";
  needs_comma_ = false;
  return *this;
}

void JsonWriter::event(Contents members) {
  enclose("data: {", members, "}\n\n");
  needs_comma_ = false;
}

void JsonWriter::item(std::string_view text) {
  if (std::exchange(needs_comma_, true)) text_ += ",";
  text_ += text;
}

void JsonWriter::enclose(std::string_view open, Contents contents, std::string_view close) {
  item(open);
  needs_comma_ = false;
  contents();
  text_ += close;
  needs_comma_ = true;
}

}  // namespace nibble
