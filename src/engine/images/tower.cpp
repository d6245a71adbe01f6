#include "engine/images/tower.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "plan/tower/tower_lowering.h"

namespace nibble {
namespace {

Step step_of(int rows, Pass pass) {
  Step step{.pass = pass};
  step.add_sequence(std::vector<int32_t>(rows), 0);
  std::vector<int32_t> pages(ceil_div(rows, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  step.add_table(0, pages);
  return step;
}

}  // namespace

Tower::Tower(const LoadPlan& plan, const TowerMemory& memory, Backend& backend, ThreadPool& pool)
    : spec_(*plan.spec), pool_(pool), patches_(plan, memory.max_tokens) {
  const DeviceCosts& costs = backend.costs();
  auto [program, pixels, positions, embeddings] = lower_tower(plan, costs);
  pixel_buffer_ = pixels;
  position_buffer_ = positions;
  embedding_buffer_ = embeddings;
  weights_.emplace(plan, 0, program, backend, pool);
  const auto pages = static_cast<int>(memory.limits.table_entries);
  backend.allocate_pool(lay_out_caches(program.caches, costs).place(program.caches, costs, pages));
  executable_ = backend.compile(std::move(program), weights_->matrices(), memory.limits);
}

std::vector<float> Tower::encode(const Image& image) {
  Step step = step_of(patches_.count(image) + (patches_.class_row().empty() ? 0 : 1), Pass::model);
  write_inputs(image, step);
  executable_->forward(step);
  executable_->forward(step_of(image.tokens(), Pass::merge));
  const int64_t width = spec_.matrices[spec_.tower->projector.back().matrix].rows;
  return executable_->read(embedding_buffer_, static_cast<int>(width));
}

void Tower::write_inputs(const Image& image, Step& step) {
  const int64_t rows = std::ssize(step.tokens);
  const int count = patches_.count(image);
  const auto send = [&](BufferRef buffer, int64_t width, auto write, std::span<const float> class_row) {
    if (std::ssize(staging_) < rows * width) staging_.resize(rows * width);
    const std::span<float> values = std::span(staging_).first(rows * width);
    pool_.for_each(image.rows, [&](int64_t band, int /*thread*/) {
      const Range own = even_part(count, image.rows, band);
      for (auto patch = static_cast<int>(own.first); patch < own.end(); ++patch) {
        (patches_.*write)(image, patches_.place(image, patch), values.subspan(patch * width, width));
      }
    });
    std::fill(std::ranges::copy(class_row, values.begin() + count * width).out, values.end(), 0.0F);
    executable_->write(buffer, static_cast<int>(width), values);
  };
  send(pixel_buffer_, spec_.matrices[spec_.decoder.embedding].cols, &Patches::write_pixels, {});
  if (const std::array grid{image.rows, image.columns}; std::exchange(grid_, grid) != grid) {
    send(position_buffer_, spec_.decoder.hidden, &Patches::write_position, patches_.class_row());
  }

  const int first = spec_.tower->first_coordinate;
  for (int row = 0; row < rows; ++row) {
    const Patches::Place place = row < count ? patches_.place(image, row) : Patches::Place{-first, -first};
    step.places.push_back({{0, first + place.row - row, first + place.column - row}});
  }
}

}  // namespace nibble
