#include "text/reply/calls/cursor.h"

#include <algorithm>

#include "base/strings.h"

namespace nibble {

bool Cursor::matches(std::string_view text, std::string_view marker) {
  if (text.size() < marker.size() && marker.starts_with(text)) reach_end();
  return text.starts_with(marker);
}

bool Cursor::next_is(std::string_view marker) { return matches(trim_left(rest()), marker); }

bool Cursor::take(std::string_view marker) {
  if (!next_is(marker)) return false;
  position_ = text_.size() - trim_left(rest()).size() + marker.size();
  return true;
}

bool Cursor::at_end() {
  if (!trim_left(rest()).empty()) return false;
  reach_end();
  return true;
}

std::string_view Cursor::take_run(std::string_view ends) {
  skip_any_of(kWhitespace);
  const std::string_view run = take_available(ends);
  if (rest().empty()) reach_end();
  return trim_right(run);
}

std::string_view Cursor::take_bytes(size_t count) {
  const std::string_view bytes = rest().substr(0, count);
  if (bytes.size() < count) reach_end();
  position_ += bytes.size();
  return bytes;
}

std::string_view Cursor::take_available(std::string_view ends) {
  return take_bytes(std::min(rest().find_first_of(ends), rest().size()));
}

void Cursor::skip_any_of(std::string_view characters) {
  position_ = std::min(text_.find_first_not_of(characters, position_), text_.size());
  if (rest().empty()) reach_end();
}

bool Cursor::skip_to(std::string_view marker) {
  const size_t at = text_.find(marker, position_);
  if (at == std::string_view::npos) {
    reach_end();
    return false;
  }
  position_ = at;
  return true;
}

}  // namespace nibble
