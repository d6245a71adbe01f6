#include "images/bitmap.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <future>

#include "base/error.h"

namespace nibble {
namespace {

// Faulting fresh memory in a page at a time takes a quarter as long as decoding into it. This is only advice.
void populate(uint8_t* start, size_t bytes) {
  constexpr size_t kAlignment = 64 << 10;  // of any system's pages
  constexpr size_t kParts = 4;
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
  if (bytes < 4 * kParts * kAlignment) return;
  const size_t skipped = -reinterpret_cast<uintptr_t>(start) % kAlignment;
  const size_t part_bytes = (bytes - skipped) / kParts / kAlignment * kAlignment;
  const auto work = [&](size_t part) { madvise(start + skipped + part * part_bytes, part_bytes, kPopulateWrite); };
  std::vector<std::future<void>> others;
  for (size_t part = 1; part < kParts; ++part) others.push_back(std::async(work, part));
  work(0);
  for (std::future<void>& other : others) other.get();
}

}  // namespace

Bitmap::Bitmap(int64_t width, int64_t height) {
  if (width < 1 || height < 1) fail("it has no pixels");
  if (std::max(width, height) > kMaxImageLength || width * height > kMaxImagePixels) {
    fail("it is {} by {} pixels, and the limits are {} million in all and {} on a side", width, height,
         kMaxImagePixels / 1'000'000, kMaxImageLength);
  }
  size = {static_cast<int>(width), static_cast<int>(height)};
  lease.resize(size.area() * Image::kChannels);
  pixels.reserve(lease.bytes());
  populate(pixels.data(), lease.bytes());
  pixels.resize(lease.bytes());
}

void lay_over_white(Bitmap& bitmap) {
  for (size_t at = 0; at < bitmap.pixels.size(); at += Image::kChannels) {
    uint8_t* pixel = &bitmap.pixels[at];
    const int alpha = pixel[3];
    for (int channel = 0; channel < 3 && alpha != 255; ++channel) {
      pixel[channel] = static_cast<uint8_t>((pixel[channel] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
  }
}

Bitmap turn_upright(Bitmap bitmap, int orientation) {
  constexpr int kBand = 32;  // stored rows that are turned together, so that whole cache lines are written
  if (orientation < 2 || orientation > 8) return bitmap;
  const auto [width, height] = bitmap.size;
  const bool transposes = orientation >= 5;
  const bool mirrors_columns = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool mirrors_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Bitmap upright(transposes ? height : width, transposes ? width : height);
  for (int band = 0; band < height; band += kBand) {
    for (int column = 0; column < width; ++column) {
      const int x = mirrors_columns ? width - 1 - column : column;
      for (int row = band; row < std::min(band + kBand, height); ++row) {
        const int y = mirrors_rows ? height - 1 - row : row;
        std::memcpy(transposes ? upright.at(x, y) : upright.at(y, x), bitmap.at(row, column), Image::kChannels);
      }
    }
  }
  return upright;
}

}  // namespace nibble
