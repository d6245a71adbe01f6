#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace nibble {

// SHA-256 of all that decides an image's pixels, and of the salt of whoever may share what is computed from them.
using ImageKey = std::array<uint8_t, 32>;

// An image, or one tile of it, at the size that a tower takes.
struct Image {
  static constexpr int kChannels = 4;  // red, green, blue, and one that is unused

  ImageKey key{};
  int rows = 0;  // of tokens
  int columns = 0;
  std::vector<uint8_t> pixels;  // row by row

  int tokens() const { return rows * columns; }
};

}  // namespace nibble
