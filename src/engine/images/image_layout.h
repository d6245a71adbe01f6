#pragma once

#include <span>

#include "backend/step.h"
#include "engine/request.h"

// Where a prompt's images lie, and what that makes of the rows around them.
namespace nibble {

// The one that has this position, or null.
const PromptImage* image_at(std::span<const PromptImage> images, int position);

// Those that have any of the positions from `first` up to `end`.
std::span<const PromptImage> images_within(std::span<const PromptImage> images, int first, int end);

// Fills in Step::places for the rows of one of its sequences. On the axes of M-RoPE, an image's tokens count its rows
// and columns from where it starts, and the text goes on after the longer of the two.
void place_rows(std::span<const PromptImage> images, const StepSequence& sequence, Step& step);

}  // namespace nibble
