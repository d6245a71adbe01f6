#include "text/reply/calls/literal_reader.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "base/utf8.h"

namespace nibble {
namespace {

// Leaves room for the message around the value, when a client sends it back.
constexpr int kMaxDepth = 64;

}  // namespace

bool LiteralReader::next_is(std::string_view marker) const { return trim_left(text_).starts_with(marker); }

bool LiteralReader::take(std::string_view marker) {
  if (!next_is(marker)) return false;
  text_ = trim_left(text_).substr(marker.size());
  after_bracket_ = marker == "}" || marker == "]" || marker == ")";
  return true;
}

std::optional<std::string_view> LiteralReader::take_until(std::string_view marker) {
  const size_t at = text_.find(marker);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view before = text_.substr(0, at);
  text_.remove_prefix(at + marker.size());
  return before;
}

std::string_view LiteralReader::take_name() { return take_run(" \t\r\n<>[]{}()=,;\"'`"); }

std::string_view LiteralReader::take_run(std::string_view ends) {
  text_ = trim_left(text_);
  const std::string_view run = text_.substr(0, text_.find_first_of(ends));
  text_.remove_prefix(run.size());
  return trim_right(run);
}

std::optional<Json> LiteralReader::take_value(int depth) {
  if (depth > kMaxDepth) return std::nullopt;
  if (take("{")) return take_object("}", depth);
  if (take("[")) return take_list("]", depth);
  if (take("(")) return take_list(")", depth);
  if (!next_is_quote()) return take_word();
  std::optional<std::string> text = take_string();
  return text ? std::optional<Json>(std::move(*text)) : std::nullopt;
}

bool LiteralReader::next_is_quote() const { return next_is("\"") || next_is("'") || next_is(kQuoteToken); }

bool LiteralReader::take_close(std::string_view close) {
  if (take(close)) return true;
  if (!lenient_) return false;
  const std::string_view rest = text_.substr(std::min(text_.find_first_not_of(" \t\r\n}])"), text_.size()));
  // A reply that ends in a number or a string may have been meant to go on.
  if (rest.empty()) return !trim(text_).empty() || after_bracket_;
  constexpr std::array kEnds = {"</",  "<tool_call",   "<|tool_call", "<|python_end|>", "<|assistant|>", "<|/",
                                "<｜", "[TOOL_CALLS]", "```"};
  return std::ranges::any_of(kEnds, [&](const char* end) { return rest.starts_with(end); });
}

std::optional<Json> LiteralReader::take_list(std::string_view close, int depth) {
  Json list = Json::array();
  while (!take(close)) {
    std::optional<Json> item = take_value(depth + 1);
    if (!item) return std::nullopt;
    list.push_back(std::move(*item));
    if (take_close(close)) break;
    if (!take(",")) return std::nullopt;
  }
  return std::optional<Json>(std::in_place, std::move(list));
}

std::optional<Json> LiteralReader::take_object(std::string_view close, int depth) {
  Json object = Json::object();
  while (!take(close)) {
    const bool bare = !next_is_quote();
    const std::optional<std::string> key = bare ? std::string(take_run(":={}(),<\"")) : take_string();
    if (!key || (bare && key->empty())) return std::nullopt;
    // After '=', as in Python, a word without quotes would be a variable.
    const bool colon = take(":");
    if (!colon && !take("=")) return std::nullopt;
    std::optional<Json> value = lenient_ && bare && colon ? take_unquoted(depth + 1) : take_value(depth + 1);
    if (!value) return std::nullopt;
    object[*key] = std::move(*value);
    if (take_close(close)) break;
    if (!take(",")) return std::nullopt;
  }
  return std::optional<Json>(std::in_place, std::move(object));
}

std::optional<Json> LiteralReader::take_unquoted(int depth) {
  if (next_is_quote() || next_is("{") || next_is("[") || next_is("(")) return take_value(depth);
  const std::string_view run = take_run("{}[](),<\"\n");
  if (run.empty() || run == "...") return std::nullopt;
  return std::optional<Json>(std::in_place, read_literal(run).value_or(Json(run)));
}

std::optional<std::string> LiteralReader::take_string() {
  if (take(kQuoteToken)) return std::optional<std::string>(take_until(kQuoteToken));
  for (const std::string_view quote : {"\"\"\"", "'''", "\"", "'"}) {
    if (!take(quote)) continue;
    std::string text;
    while (!text_.starts_with(quote)) {
      if (text_.empty()) return std::nullopt;
      const char next = text_.front();
      text_.remove_prefix(1);
      if (next != '\\') {
        text += next;
      } else if (!take_escape(text)) {
        return std::nullopt;
      }
    }
    text_.remove_prefix(quote.size());
    return text;
  }
  return std::nullopt;
}

bool LiteralReader::take_escape(std::string& out) {
  if (text_.empty()) return false;
  const char letter = text_.front();
  text_.remove_prefix(1);
  if (const size_t named = std::string_view("nrtbf\\/\"'").find(letter); named != std::string_view::npos) {
    out += "\n\r\t\b\f\\/\"'"[named];
    return true;
  }
  const size_t width = std::string_view("xuU").find(letter);
  if (width == std::string_view::npos) {
    out += {'\\', letter};  // as in Python, so that a regular expression survives
    return true;
  }
  std::optional<char32_t> code = take_hex(size_t{2} << width);
  if (code && (*code & ~0x3FFU) == 0xD800 && text_.starts_with("\\u")) {
    text_.remove_prefix(2);
    const std::optional<char32_t> low = take_hex(4);
    if (!low || (*low & ~0x3FFU) != 0xDC00) return false;
    code = 0x10000 + ((*code & 0x3FF) << 10) + (*low & 0x3FF);
  }
  if (!code || *code > 0x10FFFF) return false;
  append_character((*code & ~0x7FFU) == 0xD800 ? 0xFFFD : *code, out);
  return true;
}

std::optional<char32_t> LiteralReader::take_hex(size_t digits) {
  uint32_t code = 0;
  if (text_.size() < digits) return std::nullopt;
  const char* end = text_.data() + digits;
  if (std::from_chars(text_.data(), end, code, 16).ptr != end) return std::nullopt;
  text_.remove_prefix(digits);
  return code;
}

std::optional<Json> LiteralReader::take_word() {
  const std::string_view word = take_name();
  if (word == "True" || word == "False") return Json(word == "True");
  if (word == "None") return Json();
  Json value = Json::parse(word, nullptr, false);
  return value.is_discarded() ? std::nullopt : std::optional<Json>(std::in_place, std::move(value));
}

std::optional<Json> read_literal(std::string_view text) {
  std::optional<Json> value = LiteralReader(text).take_value();
  return trim(text).empty() ? std::move(value) : std::nullopt;
}

}  // namespace nibble
