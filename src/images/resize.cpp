#include "images/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <future>
#include <numeric>
#include <span>

#include "base/range.h"

namespace nibble {
namespace {

using Pixel = float __attribute__((vector_size(Image::kChannels * sizeof(float))));
using Levels = int32_t __attribute__((vector_size(sizeof(Pixel))));

double kernel_at(ResizeFilter filter, double distance) {
  constexpr double kSharpness = -0.5;
  const double x = std::abs(distance);
  if (filter == ResizeFilter::triangle) return std::max(1 - x, 0.0);
  if (x < 1) return ((kSharpness + 2) * x - (kSharpness + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * kSharpness : 0;
}

// Along one axis, each output is a weighted sum of the same number of consecutive inputs.
struct Taps {
  Taps(int inputs, int outputs, ResizeFilter filter) {
    const double scale = static_cast<double>(inputs) / outputs;
    const double stretch = std::max(scale, 1.0);
    const double reach = (filter == ResizeFilter::cubic ? 2 : 1) * stretch;
    count = std::min(static_cast<int>(std::ceil(2 * reach)), inputs);
    std::vector<double> exact(count);
    for (int output = 0; output < outputs; ++output) {
      const double centre = (output + 0.5) * scale;
      const int first = firsts.emplace_back(
          std::clamp(static_cast<int>(std::lround(centre - reach)), 0, inputs - static_cast<int>(count)));
      for (int tap = 0; tap < count; ++tap) exact[tap] = kernel_at(filter, (first + tap + 0.5 - centre) / stretch);
      const double sum = std::reduce(exact.begin(), exact.end());
      for (const double weight : exact) weights.push_back(static_cast<float>(weight / sum));
    }
  }

  int64_t count = 0;
  std::vector<int> firsts;
  std::vector<float> weights;
};

Levels rounded(Pixel pixel) {
  constexpr Pixel kWhite = {255, 255, 255, 255};
  const Pixel above_black = pixel > 0 ? pixel : Pixel{};
  return __builtin_convertvector((above_black < kWhite ? above_black : kWhite) + 0.5F, Levels);
}

void resize_row(const uint8_t* bytes, std::span<Pixel> inputs, const Taps& taps, std::span<Pixel> outputs) {
  auto* values = reinterpret_cast<float*>(inputs.data());
  for (size_t at = 0; at < inputs.size() * Image::kChannels; ++at) values[at] = bytes[at];
  const float* weight = taps.weights.data();
  for (size_t output = 0; output < outputs.size(); ++output) {
    Pixel sum{};
    for (const Pixel& input : inputs.subspan(taps.firsts[output], taps.count)) sum += input * *weight++;
    outputs[output] = __builtin_convertvector(rounded(sum), Pixel);
  }
}

// Only the narrowed rows that the current output row needs are kept, in a ring.
void resize_band(const Bitmap& source, const Taps& across, const Taps& down, Range rows, Bitmap& result) {
  const int width = result.size.width;
  const MemoryLease lease(down.count * width * sizeof(Pixel));
  std::vector<Pixel> ring(down.count * width);
  const auto narrowed = [&](int64_t row) { return std::span(ring).subspan(row % down.count * width, width); };
  std::vector<Pixel> inputs(source.size.width);
  std::vector<Pixel> sums(width);
  std::vector<int32_t> levels(sums.size() * Image::kChannels);
  for (int64_t row = rows.first, next = 0; row < rows.end(); ++row) {
    const int64_t first = down.firsts[row];
    for (next = std::max(next, first); next < first + down.count; ++next) {
      resize_row(source.at(next), inputs, across, narrowed(next));
    }
    std::ranges::fill(sums, Pixel{});
    for (int64_t tap = 0; tap < down.count; ++tap) {
      const float weight = down.weights[row * down.count + tap];
      const std::span<const Pixel> line = narrowed(first + tap);
      for (size_t column = 0; column < sums.size(); ++column) sums[column] += line[column] * weight;
    }
    for (size_t column = 0; column < sums.size(); ++column) {
      const Levels pixel = rounded(sums[column]);
      std::memcpy(&levels[column * Image::kChannels], &pixel, sizeof(pixel));
    }
    std::ranges::transform(levels, result.at(row), [](int32_t level) { return static_cast<uint8_t>(level); });
  }
}

}  // namespace

// On one thread it would take longer than decoding, and about as long as a tower on a GPU.
Bitmap resize(const Bitmap& source, ImageSize size, ResizeFilter filter) {
  constexpr int64_t kMinBandPixels = 128'000;
  constexpr int64_t kMaxBands = 8;
  Bitmap result(size.width, size.height);
  const Taps across(source.size.width, size.width, filter);
  const Taps down(source.size.height, size.height, filter);
  const int64_t bands = std::clamp<int64_t>(std::max(source.size.area(), size.area()) / kMinBandPixels, 1, kMaxBands);
  const auto work = [&](int64_t band) {
    resize_band(source, across, down, even_part(size.height, bands, band), result);
  };
  std::vector<std::future<void>> others;
  for (int64_t band = 1; band < bands; ++band) others.push_back(std::async(work, band));
  work(0);
  for (std::future<void>& other : others) other.get();
  return result;
}

}  // namespace nibble
