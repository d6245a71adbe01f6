#include "base/utf8.h"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace nibble {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Sequence {
  size_t needed;  // 0 if the first byte begins no character
  size_t valid;   // how many of its bytes are present and right
};

Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {1, 1};
  if (lead < 0xC2 || lead > 0xF4) return {0, 1};
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t low = 0x80;
  uint8_t high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  Sequence sequence{static_cast<size_t>(std::countl_one(lead)), 1};
  for (; sequence.valid < std::min(sequence.needed, bytes.size()); ++sequence.valid, low = 0x80, high = 0xBF) {
    const auto next = static_cast<uint8_t>(bytes[sequence.valid]);
    if (next < low || next > high) break;
  }
  return sequence;
}

}  // namespace

size_t character_length(std::string_view bytes) {
  const auto [needed, valid] = first_sequence(bytes);
  return valid == needed ? needed : 0;
}

std::string take_whole_characters(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const auto [needed, valid] = first_sequence(rest);
    if (valid < needed && valid == rest.size()) break;
    text += valid == needed ? rest.substr(0, valid) : kReplacement;
    rest.remove_prefix(valid);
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

size_t count_characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

char32_t take_character(std::string_view& utf8) {
  const auto lead = static_cast<uint8_t>(utf8[0]);
  const size_t length = first_sequence(utf8).valid;
  char32_t code = length == 1 ? lead : lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) code = code << 6 | (utf8[i] & 0x3F);
  utf8.remove_prefix(length);
  return code;
}

void append_character(char32_t code, std::string& utf8) {
  int tail = 0;
  for (const char32_t first_longer : {0x80, 0x800, 0x10000}) tail += code >= first_longer ? 1 : 0;
  utf8 += static_cast<char>((tail == 0 ? 0 : 0xFF80U >> tail) | code >> (6 * tail));
  while (--tail >= 0) utf8 += static_cast<char>(0x80 | (code >> (6 * tail) & 0x3F));
}

}  // namespace nibble
