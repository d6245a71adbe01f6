#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace nibble {

// Reads markers and values from the front of a text. After a failure, where it stands is of no use.
class LiteralReader {
 public:
  static constexpr std::string_view kQuoteToken = "<|\"|>";

  // A lenient reader lets brackets stay open where a call ends, and a bare key have a string without quotes.
  explicit LiteralReader(std::string_view& text, bool lenient = false) : text_(text), lenient_(lenient) {}

  // These two skip whitespace first.
  bool next_is(std::string_view marker) const;
  bool take(std::string_view marker);
  // The text before `marker`, which is taken too.
  std::optional<std::string_view> take_until(std::string_view marker);
  // The text before the first of `ends`, trimmed.
  std::string_view take_run(std::string_view ends);
  // A function's or a parameter's name; empty if there is none.
  std::string_view take_name();
  // JSON or a Python literal. Keys may be bare, and strings may stand unescaped between two kQuoteToken.
  std::optional<Json> take_value(int depth = 0);
  // What follows an opening bracket: pairs that ':' or '=' joins, and `close`.
  std::optional<Json> take_object(std::string_view close, int depth = 0);
  // After an item, the closing bracket, which may be missing if the reader is lenient.
  bool take_close(std::string_view close);

 private:
  bool next_is_quote() const;
  std::optional<Json> take_list(std::string_view close, int depth);
  std::optional<Json> take_unquoted(int depth);
  std::optional<std::string> take_string();
  std::optional<Json> take_word();
  bool take_escape(std::string& out);
  std::optional<char32_t> take_hex(size_t digits);

  std::string_view& text_;
  bool lenient_;
  bool after_bracket_ = false;
};

// The value that the whole of `text` spells, if it is one.
std::optional<Json> read_literal(std::string_view text);

}  // namespace nibble
