#include "images/sizing.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/error.h"

// The order of these operations is the processors' own: one step of rounding changes the number of tokens.
namespace nibble {
namespace {

int floor_of(double value) { return static_cast<int>(std::floor(value)); }

ImageSize fill_token_budget(ImageSize given, const ImageRules& rules) {
  const int unit = rules.token_side();
  const double factor = std::sqrt(static_cast<double>(rules.max_pixels) / static_cast<double>(given.area()));
  ImageSize size{floor_of(factor * given.width / unit) * unit, floor_of(factor * given.height / unit) * unit};
  if (size.height == 0) size = {std::min(given.width / given.height, rules.max_tokens()) * unit, unit};
  if (size.width == 0) size = {unit, std::min(given.height / given.width, rules.max_tokens()) * unit};
  if (std::max(size.width, size.height) > rules.side) fail("it is too long and thin for this model's tower");
  return size;
}

ImageSize keep_within_areas(ImageSize given, const ImageRules& rules) {
  constexpr int kMaxRatio = 200;
  if (std::max(given.width, given.height) > kMaxRatio * std::min(given.width, given.height)) {
    fail("it is {} by {} pixels, and this model takes none that is more than {} times as long as it is wide",
         given.width, given.height, kMaxRatio);
  }
  const int unit = rules.token_side();
  const auto each_side = [&](const auto& in_units) {
    return ImageSize{static_cast<int>(in_units(given.width)) * unit, static_cast<int>(in_units(given.height)) * unit};
  };
  const auto area = static_cast<double>(given.area());
  ImageSize size = each_side([&](double side) { return std::nearbyint(side / unit); });
  if (size.area() > rules.max_pixels) {
    const double factor = std::sqrt(area / static_cast<double>(rules.max_pixels));
    size = each_side([&](double side) { return std::max(1.0, std::floor(side / factor / unit)); });
  } else if (size.area() < rules.min_pixels) {
    const double factor = std::sqrt(static_cast<double>(rules.min_pixels) / area);
    size = each_side([&](double side) { return std::ceil(side * factor / unit); });
  }
  // With a low limit, rounding up can pass it. The tower has no room for that.
  while (size.area() > rules.max_pixels) (size.width > size.height ? size.width : size.height) -= unit;
  return size;
}

ImageFit fit_in_tiles(ImageSize given, const ImageRules& rules) {
  const int side = rules.side;
  ImageFit fit;
  std::tuple<bool, double, int> best{true, 0, 0};
  for (int rows = 1; rows <= rules.max_tiles; ++rows) {
    for (int columns = 1; rows * columns <= rules.max_tiles; ++columns) {
      // The least enlargement, or else the least reduction.
      const double scale = std::min(1.0 * rows * side / given.height, 1.0 * columns * side / given.width);
      const std::tuple rank(scale < 1, scale < 1 || rules.fills_canvas ? -scale : scale, rows * columns);
      if (rank < best) std::tie(best, fit) = std::pair(rank, ImageFit{{}, rows, columns});
    }
  }
  const auto target = [&](int own, int tiles) {
    return rules.fills_canvas ? tiles * side : std::clamp(own, side, tiles * side);
  };
  ImageSize& size = fit.size = {target(given.width, fit.columns), target(given.height, fit.rows)};
  const double across = 1.0 * size.width / given.width;
  const double down = 1.0 * size.height / given.height;
  if (across < down) {
    size.height = std::clamp(floor_of(given.height * across), 1, size.height);
  } else {
    size.width = std::clamp(floor_of(given.width * down), 1, size.width);
  }
  return fit;
}

}  // namespace

ImageFit fit_image(ImageSize given, const ImageRules& rules) {
  switch (rules.sizing) {
    case Sizing::tiles: return fit_in_tiles(given, rules);
    case Sizing::token_budget: return {fill_token_budget(given, rules)};
    case Sizing::area: return {keep_within_areas(given, rules)};
    case Sizing::square: break;
  }
  return {{rules.side, rules.side}};
}

}  // namespace nibble
