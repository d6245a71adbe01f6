#pragma once

#include <cstdint>
#include <vector>

#include "base/image.h"
#include "base/requests/memory_budget.h"

namespace nibble {

inline constexpr int64_t kMaxImageBytes = int64_t{64} << 20;
inline constexpr int64_t kMaxImagePixels = 256'000'000;
inline constexpr int64_t kMaxImageLength = 65535;  // of a side

struct ImageSize {
  int width = 0;
  int height = 0;

  int64_t area() const { return int64_t{width} * height; }
  bool operator==(const ImageSize&) const = default;
};

// Rows of red, green, blue and alpha, in memory that is leased.
struct Bitmap {
  // All zeros. Throws an Error, before it takes any memory, if the size is beyond the limits.
  Bitmap(int64_t width, int64_t height);

  uint8_t* at(int64_t row, int64_t column = 0) { return &pixels[(row * size.width + column) * Image::kChannels]; }
  const uint8_t* at(int64_t row, int64_t column = 0) const {
    return &pixels[(row * size.width + column) * Image::kChannels];
  }

  ImageSize size;
  MemoryLease lease;
  std::vector<uint8_t> pixels;
};

void lay_over_white(Bitmap& bitmap);
// By the value of EXIF's orientation tag.
Bitmap turn_upright(Bitmap bitmap, int orientation);

}  // namespace nibble
