#pragma once

#include "images/bitmap.h"
#include "models/image_rules.h"

namespace nibble {

// With antialiasing, as Pillow does: the width and then the height, rounding to bytes after each.
Bitmap resize(const Bitmap& source, ImageSize size, ResizeFilter filter);

}  // namespace nibble
