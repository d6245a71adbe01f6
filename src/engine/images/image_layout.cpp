#include "engine/images/image_layout.h"

#include <algorithm>

namespace nibble {

const PromptImage* image_at(std::span<const PromptImage> images, int position) {
  const std::span<const PromptImage> found = images_within(images, position, position + 1);
  return found.empty() ? nullptr : found.data();
}

std::span<const PromptImage> images_within(std::span<const PromptImage> images, int first, int end) {
  const auto from = std::ranges::upper_bound(images, first, {}, &PromptImage::end);
  return {from, std::ranges::lower_bound(from, images.end(), end, {}, &PromptImage::position)};
}

void place_rows(std::span<const PromptImage> images, const StepSequence& sequence, Step& step) {
  step.places.resize(sequence.first_row + sequence.rows);
  int shift = 0;
  for (int row = 0; row < sequence.rows; ++row) {
    const int position = sequence.first_position + row;
    for (; !images.empty() && images.front().end() <= position; images = images.subspan(1)) {
      const Image& passed = *images.front().image;
      shift += std::max(passed.rows, passed.columns) - passed.tokens();
    }
    RowPlace& place = step.places[sequence.first_row + row] = {{shift, shift, shift}};
    if (images.empty() || position < images.front().position) continue;
    const Image& image = *images.front().image;
    const int token = position - images.front().position;
    const int start = shift - token;
    place = {{start, start + token / image.columns, start + token % image.columns}, image.tokens() - 1 - token};
  }
}

}  // namespace nibble
