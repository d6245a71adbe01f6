#include "base/utf8.h"

#include <utf8.h>

#include <algorithm>
#include <iterator>

namespace nibble {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";
constexpr size_t kMaxCharacterBytes = 4;

// How many bytes at the front are the start of a character that lacks its end. Python and Rust replace each such run
// with one U+FFFD, and utfcpp's own replacing counts otherwise.
size_t unfinished_length(std::string_view bytes) {
  for (size_t size = std::min(bytes.size(), kMaxCharacterBytes - 1); size > 0; --size) {
    for (const char filler : {'\x80', '\xBF'}) {
      if (character_length(std::string(bytes.substr(0, size)).append(kMaxCharacterBytes, filler)) > size) return size;
    }
  }
  return 0;
}

}  // namespace

size_t character_length(std::string_view bytes) {
  const std::string_view front = bytes.substr(0, kMaxCharacterBytes);
  if (utf8::find_invalid(front.begin(), front.end()) == front.begin()) return 0;
  std::string_view rest = front;
  take_character(rest);
  return front.size() - rest.size();
}

std::string take_whole_characters(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (true) {
    const size_t valid = utf8::find_invalid(rest.begin(), rest.end()) - rest.begin();
    text += rest.substr(0, valid);
    rest.remove_prefix(valid);
    const size_t unfinished = unfinished_length(rest);
    if (unfinished == rest.size()) break;
    text += kReplacement;
    rest.remove_prefix(std::max<size_t>(unfinished, 1));
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

std::string to_valid_utf8(std::string_view bytes) {
  std::string rest(bytes);
  std::string text = take_whole_characters(rest);
  if (!rest.empty()) text += kReplacement;
  return text;
}

size_t count_characters(std::string_view text) { return utf8::distance(text.begin(), text.end()); }

char32_t take_character(std::string_view& text) {
  auto next = text.begin();
  const char32_t code = utf8::next(next, text.end());
  text = {next, text.end()};
  return code;
}

void append_character(char32_t code, std::string& text) { utf8::unchecked::append(code, std::back_inserter(text)); }

}  // namespace nibble
