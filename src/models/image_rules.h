#pragma once

#include <cstdint>
#include <string>

namespace nibble {

enum class Sizing : uint8_t {
  square,        // stretched to a square of `side`
  tiles,         // fitted into at most `max_tiles` such squares, with a stretched copy if there are several
  token_budget,  // scaled, up or down, to as many tokens as `max_pixels` holds
  area,          // scaled only as far as `min_pixels` and `max_pixels` demand
};

enum class ResizeFilter : uint8_t { triangle, cubic };

// How a checkpoint's processor turns an image into pixels and text.
struct ImageRules {
  Sizing sizing = Sizing::square;
  ResizeFilter filter = ResizeFilter::cubic;
  int patch = 0;  // pixels on a side
  int merge = 0;  // a token's patches on a side
  int side = 0;   // a square's or a tile's, or else the longest that there are positions for, or 0
  int max_tiles = 1;
  bool fills_canvas = false;  // a small image is enlarged to the most tiles
  int64_t min_pixels = 0;
  int64_t max_pixels = 0;
  bool max_pixels_chosen = false;  // by the user

  // The chat template writes the placeholder, which becomes: before, a `token` for each of the tower's rows, after.
  std::string placeholder;
  std::string before;
  std::string token;
  std::string after;
  // With several tiles, these follow each tile, and each row's last. The whole image comes last in any case.
  std::string after_tile;
  std::string after_row;
  std::string before_whole;

  int token_side() const { return patch * merge; }
  bool has_fixed_size() const { return sizing == Sizing::square || sizing == Sizing::tiles; }
  // From one pass of the tower.
  int max_tokens() const {
    return static_cast<int>((has_fixed_size() ? int64_t{side} * side : max_pixels) / token_side() / token_side());
  }
  ImageRules limited_to(int tokens) const {
    ImageRules rules = *this;
    if (tokens < max_tokens()) rules.max_pixels = int64_t{tokens} * token_side() * token_side();
    if (rules.min_pixels > rules.max_pixels) rules.min_pixels = rules.max_pixels;
    return rules;
  }
};

}  // namespace nibble
