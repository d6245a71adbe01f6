#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "images/bitmap.h"

namespace nibble {

// A JPEG, PNG, WebP or GIF file, known by its first bytes: its first frame, upright and opaque. Gamma and colour
// profiles are ignored, as they were in training. An Error says what is wrong with "it".
Bitmap decode_image(std::string_view file);

using FileBytes = std::span<const uint8_t>;

struct Decoded {
  Bitmap bitmap;
  int orientation = 1;
  bool opaque = false;
};

Decoded decode_gif(FileBytes file);
Decoded decode_jpeg(FileBytes file);
Decoded decode_png(FileBytes file);
Decoded decode_webp(FileBytes file);

// 1, for upright, if the data does not say or is damaged.
int exif_orientation(FileBytes exif);

}  // namespace nibble
