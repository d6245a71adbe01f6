#pragma once

#include "images/bitmap.h"
#include "models/image_rules.h"

namespace nibble {

struct ImageFit {
  ImageSize size;
  // Of tiles, which it fills from the top left.
  int rows = 1;
  int columns = 1;
};

// What an image is resized to. Throws an Error if the rules have no place for its shape.
ImageFit fit_image(ImageSize given, const ImageRules& rules);

}  // namespace nibble
