#include "text/byte_level.h"

#include <array>
#include <cstdint>

#include "base/utf8.h"

namespace nibble {
namespace {

constexpr auto kCodes = [] {
  std::array<char32_t, 256> codes{};
  for (char32_t byte = 0, shifted = 256; byte < 256; ++byte) {
    const bool prints = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    codes[byte] = prints ? byte : shifted++;
  }
  return codes;
}();

constexpr auto kBytes = [] {
  std::array<int, 324> bytes{};
  bytes.fill(-1);
  for (int byte = 0; byte < 256; ++byte) bytes[kCodes[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string to_byte_level(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) append_character(kCodes[static_cast<uint8_t>(byte)], spelling);
  return spelling;
}

std::string from_byte_level(std::string_view spelling) {
  std::string bytes;
  for (std::string_view rest = spelling; !rest.empty();) {
    const char32_t code = take_character(rest);
    if (code >= kBytes.size() || kBytes[code] < 0) return std::string(spelling);
    bytes += static_cast<char>(kBytes[code]);
  }
  return bytes;
}

}  // namespace nibble
