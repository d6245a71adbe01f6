#pragma once

#include <span>
#include <vector>

#include "base/image.h"
#include "plan/load_plan.h"

namespace nibble {

// What a tower's program takes for each patch of an image, in the order that tower_lowering.h gives.
class Patches {
 public:
  struct Place {
    int row = 0;
    int column = 0;
  };

  // No image has more than `max_tokens`.
  Patches(const LoadPlan& tower, int max_tokens);

  int count(const Image& image) const { return image.tokens() * merge_ * merge_; }
  Place place(const Image& image, int patch) const;

  void write_pixels(const Image& image, Place place, std::span<float> values) const;
  void write_position(const Image& image, Place place, std::span<float> values) const;
  // With its position. Empty if the tower has none.
  std::span<const float> class_row() const { return class_row_; }

 private:
  void add_entry(int64_t entry, float weight, std::span<float> values) const;

  const TowerSpec& spec_;
  int merge_ = spec_.images.merge;
  std::vector<float> table_;
  int64_t axis_entries_ = 0;  // that were read of each half of a table by axis
  std::vector<float> class_row_;
};

}  // namespace nibble
