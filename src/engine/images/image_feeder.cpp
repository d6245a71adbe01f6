#include "engine/images/image_feeder.h"

#include <algorithm>
#include <utility>

#include "engine/images/image_layout.h"

namespace nibble {

void ImageFeeder::feed(Batch& batch) {
  Step& step = batch.step;
  for (size_t index = 0; index < batch.chunks.size(); ++index) {
    Sequence& sequence = *batch.chunks[index].sequence;
    const std::span<const PromptImage> images = sequence.request().images;
    if (images.empty()) continue;
    const StepSequence& placed = step.sequences[index];
    if (tower_.by_axis || tower_.sees_whole_images) place_rows(images, placed, step);

    const int end = placed.first_position + placed.rows;
    for (const PromptImage& one : images_within(images, placed.first_position, end)) {
      auto& [key, embeddings] = sequence.image;
      if (!embeddings || key != one.image->key) sequence.image = {one.image->key, embeddings_of(*one.image)};
      const int first = std::max(one.position, placed.first_position);
      const Range rows{placed.first_row + first - placed.first_position, std::min(one.end(), end) - first};
      const Range values = Range{first - one.position, rows.count}.times(std::ssize(*embeddings) / one.image->tokens());
      if (step.image_rows.empty()) step.image_values = std::exchange(spare_values_, {});
      step.image_rows.push_back(rows);
      step.image_values.insert(step.image_values.end(), embeddings->begin() + values.first,
                               embeddings->begin() + values.end());
      std::fill_n(step.tokens.begin() + rows.first, rows.count, tower_.filler_token);
      if (one.end() <= end) embeddings.reset();
    }
  }
}

void ImageFeeder::reclaim(Step& step) {
  if (step.image_rows.empty()) return;
  spare_values_ = std::exchange(step.image_values, {});
  spare_values_.clear();
}

ImageFeeder::Cache::Pointer ImageFeeder::embeddings_of(const Image& image) {
  if (Cache::Pointer known = cache_.find(image.key)) return known;
  auto embeddings = std::make_shared<const std::vector<float>>(encode_(image));
  cache_.add(image.key, embeddings, embeddings->size() * sizeof(float));
  ++encoded_;
  return embeddings;
}

}  // namespace nibble
