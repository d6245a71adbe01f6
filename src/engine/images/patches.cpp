#include "engine/images/patches.h"

#include <algorithm>

#include "quant/matrix_values.h"

namespace nibble {

Patches::Patches(const LoadPlan& tower, int max_tokens) : spec_(*tower.spec->tower) {
  const int64_t width = tower.spec->decoder.hidden;
  const auto read = [&](VectorId id, Range entries) {
    return tower.options.random_weights ? std::vector<float>(entries.count * width)
                                        : read_finite(tower.binding->vectors[id], entries.times(width));
  };
  const int64_t entries = tower.spec->vectors[spec_.position_table].size / width;
  if (spec_.positions == PatchPositions::by_axis) {
    axis_entries_ = std::min<int64_t>(spec_.table_side, int64_t{max_tokens} * merge_);
    for (const int first : {0, spec_.table_side}) {
      std::ranges::copy(read(spec_.position_table, {first, axis_entries_}), std::back_inserter(table_));
    }
  } else {
    table_ = read(spec_.position_table, {0, entries});
  }
  if (spec_.class_embedding == kAbsent) return;
  class_row_ = read(spec_.class_embedding, {0, 1});
  add_entry(entries - 1, 1, class_row_);
}

Patches::Place Patches::place(const Image& image, int patch) const {
  const int token = patch / (merge_ * merge_);
  return {token / image.columns * merge_ + patch / merge_ % merge_, token % image.columns * merge_ + patch % merge_};
}

void Patches::write_pixels(const Image& image, Place place, std::span<float> values) const {
  const int64_t side = spec_.images.patch;
  const int64_t stride = int64_t{image.columns} * spec_.images.token_side() * Image::kChannels;
  const uint8_t* corner = &image.pixels[(place.row * stride + int64_t{place.column} * Image::kChannels) * side];
  const int64_t step = spec_.channel_last ? 3 : 1;
  for (int64_t plane = 0; plane < int64_t{3} * spec_.frames; ++plane) {
    const int64_t channel = plane / spec_.frames;
    const float scale = spec_.pixel_scales[channel];
    const float offset = spec_.pixel_offsets[channel];
    float* to = &values[spec_.channel_last ? plane : plane * side * side];
    for (int64_t y = 0; y < side; ++y) {
      const uint8_t* from = corner + y * stride + channel;
      for (int64_t x = 0; x < side; ++x) {
        to[(y * side + x) * step] = static_cast<float>(from[x * Image::kChannels]) * scale + offset;
      }
    }
  }
}

void Patches::write_position(const Image& image, Place place, std::span<float> values) const {
  std::ranges::fill(values, 0.0F);
  if (spec_.positions == PatchPositions::each) {
    return add_entry(int64_t{place.row} * image.columns * merge_ + place.column, 1, values);
  }
  if (spec_.positions == PatchPositions::by_axis) {
    add_entry(place.column, 1, values);
    return add_entry(axis_entries_ + place.row, 1, values);
  }
  const int last = spec_.table_side - 1;
  const auto neighbours = [&](int at, int tokens) {
    const double exact = static_cast<double>(at) * last / (tokens * merge_ - 1);
    const auto low = static_cast<int>(exact);
    const auto share = static_cast<float>(exact - low);
    return std::array{std::pair(low, 1 - share), std::pair(std::min(low + 1, last), share)};
  };
  for (const auto& [row, row_weight] : neighbours(place.row, image.rows)) {
    for (const auto& [column, column_weight] : neighbours(place.column, image.columns)) {
      add_entry(int64_t{row} * spec_.table_side + column, row_weight * column_weight, values);
    }
  }
}

void Patches::add_entry(int64_t entry, float weight, std::span<float> values) const {
  const float* from = &table_[entry * values.size()];
  for (size_t col = 0; col < values.size(); ++col) values[col] += weight * from[col];
}

}  // namespace nibble
