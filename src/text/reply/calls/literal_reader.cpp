#include "text/reply/calls/literal_reader.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

// Leaves room for the message around the value, when a client sends it back.
constexpr size_t kMaxOpenBrackets = 64;

// Empty if no string begins.
std::string_view take_quote(Cursor& in) {
  constexpr std::array<std::string_view, 5> kQuotes = {kQuoteToken, R"(""")", "'''", "\"", "'"};
  const auto* quote = std::ranges::find_if(kQuotes, [&](std::string_view one) { return in.take(one); });
  return quote != kQuotes.end() ? *quote : "";
}

std::optional<char32_t> take_hex(Cursor& in, size_t count) {
  uint32_t code = 0;
  const std::string_view digits = in.take_bytes(count);
  const char* end = digits.data() + digits.size();
  if (digits.size() < count || std::from_chars(digits.data(), end, code, 16).ptr != end) return std::nullopt;
  return code;
}

// What follows a backslash.
bool take_escape(Cursor& in, std::string& text) {
  const size_t start = in.position();
  const std::string_view letter = in.take_bytes(1);
  if (letter.empty()) return false;
  if (const size_t named = std::string_view("nrtbf\\/\"'").find(letter); named != std::string_view::npos) {
    text += "\n\r\t\b\f\\/\"'"[named];
    return true;
  }
  const size_t width = std::string_view("xuU").find(letter);
  if (width == std::string_view::npos) {
    text += '\\';  // as in Python, so that a regular expression survives
    in.move_to(start);
    return true;
  }
  std::optional<char32_t> code = take_hex(in, size_t{2} << width);
  if (code && (*code & ~0x3FFU) == 0xD800 && in.starts_with("\\u")) {
    in.take_bytes(2);
    const std::optional<char32_t> low = take_hex(in, 4);
    if (!low || (*low & ~0x3FFU) != 0xDC00) return false;
    code = 0x10000 + ((*code & 0x3FF) << 10) + (*low & 0x3FF);
  }
  if (!code || *code > 0x10FFFF) return false;
  append_character((*code & ~0x7FFU) == 0xD800 ? 0xFFFD : *code, text);
  return true;
}

std::optional<std::string> take_rest_of_string(Cursor& in, std::string_view quote) {
  std::string text;
  Reading reading = Reading::unfinished;
  while (reading == Reading::unfinished) reading = take_string_piece(in, quote, text);
  return reading == Reading::done ? std::optional(std::move(text)) : std::nullopt;
}

// These two give JSON, which is empty if there is no value.
std::string take_word(Cursor& in) {
  const std::string_view word = in.take_name();
  if (word == "True" || word == "False") return lower_case(word);
  if (word == "None") return "null";
  const Json value = Json::parse(word, nullptr, false);
  return value.is_discarded() ? "" : python_dumps(value);
}

std::string take_unquoted(Cursor& in) {
  const std::string_view run = in.take_run("{}[](),<\"\n");
  return run.empty() || run == "..." ? "" : python_dumps(read_literal(run).value_or(Json(run)));
}

std::optional<std::string> take_whole(Cursor& in, LiteralReader reader) {
  std::string json;
  Reading reading = Reading::unfinished;
  while (reading == Reading::unfinished && !in.starved()) reading = reader.step(in, json);
  return reading == Reading::done ? std::optional(std::move(json)) : std::nullopt;
}

}  // namespace

LiteralReader::LiteralReader(std::string_view close, bool lenient)
    : lenient_(lenient), state_(State::first_item), open_{{.close = close, .json_close = "", .has_keys = true}} {}

Reading LiteralReader::step(Cursor& in, std::string& json) {
  std::string piece;
  State next = State::failed;
  switch (state_) {
    case State::value:
    case State::unquoted_value: next = read_value(in, piece); break;
    case State::string: next = read_string(in, piece); break;
    case State::first_item:
    case State::next_item: next = read_item(in, piece); break;
    case State::after_value: next = read_after_value(in, piece); break;
    case State::failed: break;
  }
  if (in.starved()) return Reading::unfinished;
  state_ = next;
  if (next == State::failed) return Reading::failed;
  json += piece;
  return next == State::after_value && open_.empty() ? Reading::done : Reading::unfinished;
}

LiteralReader::State LiteralReader::read_value(Cursor& in, std::string& json) {
  if (open_.size() > kMaxOpenBrackets) return State::failed;
  if (in.take("{")) {
    json = "{";
    return open(in, {.close = "}", .json_close = "}", .has_keys = true});
  }
  if (const bool square = in.take("["); square || in.take("(")) {
    json = "[";
    return open(in, {.close = square ? "]" : ")", .json_close = "]", .has_keys = false});
  }
  quote_ = take_quote(in);
  if (!quote_.empty()) {
    json = "\"";
    return State::string;
  }
  json = state_ == State::unquoted_value ? take_unquoted(in) : take_word(in);
  return json.empty() ? State::failed : State::after_value;
}

LiteralReader::State LiteralReader::read_string(Cursor& in, std::string& json) const {
  std::string text;
  const Reading reading = take_string_piece(in, quote_, text);
  if (reading == Reading::failed) return State::failed;
  json = reading == Reading::done ? "\"" : json_escaped(text);
  return reading == Reading::done ? State::after_value : State::string;
}

LiteralReader::State LiteralReader::read_item(Cursor& in, std::string& json) {
  if (in.take(open_.back().close)) return close(in, json);
  if (state_ == State::next_item) json = ", ";
  if (!open_.back().has_keys) return State::value;
  const std::string_view quote = take_quote(in);
  const bool bare = quote.empty();
  const std::optional<std::string> key = bare ? std::string(in.take_run(":={}(),<\"")) : take_rest_of_string(in, quote);
  if (!key || (bare && key->empty())) return State::failed;
  // After '=', as in Python, a word without quotes would be a variable.
  const bool colon = in.take(":");
  if (!colon && !in.take("=")) return State::failed;
  json += python_dumps(*key) + ": ";
  return lenient_ && bare && colon ? State::unquoted_value : State::value;
}

LiteralReader::State LiteralReader::read_after_value(Cursor& in, std::string& json) {
  if (take_close(in, open_.back().close, lenient_)) return close(in, json);
  return in.take(",") ? State::next_item : State::failed;
}

LiteralReader::State LiteralReader::open(const Cursor& in, const Bracket& bracket) {
  if (!in.starved()) open_.push_back(bracket);
  return State::first_item;
}

LiteralReader::State LiteralReader::close(const Cursor& in, std::string& json) {
  json = open_.back().json_close;
  if (!in.starved()) open_.pop_back();
  return State::after_value;
}

std::optional<Json> take_members(Cursor& in, std::string_view close, bool lenient) {
  const std::optional<std::string> members = take_whole(in, LiteralReader(close, lenient));
  return members ? std::optional<Json>(std::in_place, Json::parse("{" + *members + "}")) : std::nullopt;
}

std::optional<std::string> take_string(Cursor& in) {
  const std::string_view quote = take_quote(in);
  return quote.empty() ? std::nullopt : take_rest_of_string(in, quote);
}

std::optional<Json> read_literal(std::string_view text) {
  Cursor in(text);
  const std::optional<std::string> json = take_whole(in, LiteralReader());
  return json && in.at_end() ? std::optional<Json>(std::in_place, Json::parse(*json)) : std::nullopt;
}

Reading take_string_piece(Cursor& in, std::string_view quote, std::string& text) {
  const bool has_escapes = quote != kQuoteToken;
  const std::string_view run = in.take_available(std::string{quote.front(), has_escapes ? '\\' : quote.front()});
  text += run;
  if (!run.empty()) return Reading::unfinished;
  if (in.starts_with(quote)) {
    in.take_bytes(quote.size());
    return Reading::done;
  }
  const std::string_view next = in.take_bytes(1);
  if (next == "\\") return take_escape(in, text) ? Reading::unfinished : Reading::failed;
  text += next;
  return next.empty() ? Reading::failed : Reading::unfinished;
}

bool take_close(Cursor& in, std::string_view close, bool lenient) {
  if (in.take(close)) return true;
  if (!lenient) return false;
  constexpr std::array kEnds = {"</",  "<tool_call",   "<|tool_call", "<|python_end|>", "<|assistant|>", "<|/",
                                "<｜", "[TOOL_CALLS]", "```"};
  const size_t start = in.position();
  in.skip_any_of(" \t\r\n}])");
  // A reply that ends in a number or a string may have been meant to go on.
  const std::string_view before = trim_right(in.since(0));
  const bool after_bracket = before.ends_with('}') || before.ends_with(']') || before.ends_with(')');
  const bool ends = (after_bracket && in.at_models_end()) ||
                    std::ranges::any_of(kEnds, [&](const char* end) { return in.starts_with(end); });
  in.move_to(start);
  return ends;
}

std::string json_escaped(std::string_view text) {
  const std::string quoted = python_dumps(text);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace nibble
