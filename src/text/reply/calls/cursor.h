#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace nibble {

// Why a text ends where it does.
enum class TextEnd : uint8_t { more_may_come, cut_short, by_the_model };

// How far a reader has come with what it reads.
enum class Reading : uint8_t { unfinished, done, failed };

// Takes markers and words from a text that may still grow. A question that only more text could settle is answered as
// at the end, and leaves the cursor starved. Readers go in short steps, and a step that starves must change nothing, as
// it is taken again later. So what they read does not depend on how the text was cut.
class Cursor {
 public:
  explicit Cursor(std::string_view text, TextEnd end = TextEnd::by_the_model, size_t position = 0)
      : text_(text), end_(end), position_(position) {}

  bool starved() const { return starved_; }
  size_t position() const { return position_; }
  void move_to(size_t position) { position_ = position; }
  std::string_view since(size_t position) const { return text_.substr(position, position_ - position); }
  std::string_view rest() const { return text_.substr(position_); }

  // These skip whitespace first.
  bool next_is(std::string_view marker);
  bool take(std::string_view marker);
  bool at_end();
  // And the model chose to end there.
  bool at_models_end() { return at_end() && end_ == TextEnd::by_the_model; }
  // The text before the first of `ends`, trimmed.
  std::string_view take_run(std::string_view ends);
  // A function's or a parameter's name; empty if there is none.
  std::string_view take_name() { return take_run(" \t\r\n<>[]{}()=,;\"'`"); }

  // These do not.
  bool starts_with(std::string_view marker) { return matches(rest(), marker); }
  // Fewer at the end.
  std::string_view take_bytes(size_t count);
  // As much as has come of the text before the first of `ends`. It never starves.
  std::string_view take_available(std::string_view ends);
  void skip_any_of(std::string_view characters);
  // Stops before the marker, or stays if there is none.
  bool skip_to(std::string_view marker);

 private:
  bool matches(std::string_view text, std::string_view marker);
  void reach_end() { starved_ = starved_ || end_ == TextEnd::more_may_come; }

  std::string_view text_;
  TextEnd end_;
  size_t position_;
  bool starved_ = false;
};

}  // namespace nibble
