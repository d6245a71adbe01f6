#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "text/reply/calls/cursor.h"

// JSON and Python's literals. Keys may be bare, and strings may stand unescaped between two kQuoteToken. If `lenient`,
// brackets may stay open where a call ends, and a bare key may have a string without quotes.
namespace nibble {

inline constexpr std::string_view kQuoteToken = "<|\"|>";

// Writes a literal as JSON while it reads it, with the spacing of Python's json.dumps.
class LiteralReader {
 public:
  // Of one value, strictly.
  LiteralReader() = default;
  // Of what follows an opening bracket: pairs that ':' or '=' joins, and `close`. It writes no braces around them.
  LiteralReader(std::string_view close, bool lenient);

  Reading step(Cursor& in, std::string& json);

 private:
  enum class State : uint8_t { value, unquoted_value, string, first_item, next_item, after_value, failed };
  struct Bracket {
    std::string_view close;
    std::string_view json_close;
    bool has_keys;
  };

  // Each gives the next state.
  State read_value(Cursor& in, std::string& json);
  State read_string(Cursor& in, std::string& json) const;
  State read_item(Cursor& in, std::string& json);
  State read_after_value(Cursor& in, std::string& json);
  State open(const Cursor& in, const Bracket& bracket);
  State close(const Cursor& in, std::string& json);

  bool lenient_ = false;
  State state_ = State::value;
  std::vector<Bracket> open_;
  std::string_view quote_;
};

// These read all in one step. After a failure, where the cursor stands is of no use.
std::optional<Json> take_members(Cursor& in, std::string_view close, bool lenient);
std::optional<std::string> take_string(Cursor& in);
// The value that the whole of `text` spells, if it is one.
std::optional<Json> read_literal(std::string_view text);

// One step within a string that `quote` ends: a run of plain text, an escape, or the end.
Reading take_string_piece(Cursor& in, std::string_view quote, std::string& text);
// After an item, the closing bracket.
bool take_close(Cursor& in, std::string_view close, bool lenient);

// As it stands within a JSON string.
std::string json_escaped(std::string_view text);

}  // namespace nibble
