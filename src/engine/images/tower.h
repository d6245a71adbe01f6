#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "engine/images/patches.h"
#include "engine/ranks/weights.h"
#include "plan/memory_plan.h"

namespace nibble {

// A vision tower on a device. It has a program and pages of its own, so it disturbs none of the model's steps.
class Tower {
 public:
  // The plan is the tower's own. All must outlive this.
  Tower(const LoadPlan& plan, const TowerMemory& memory, Backend& backend, ThreadPool& pool);

  // A row of the model's width for each token. It waits for the device.
  std::vector<float> encode(const Image& image);

 private:
  void write_inputs(const Image& image, Step& step);

  const ModelSpec& spec_;
  ThreadPool& pool_;
  Patches patches_;
  BufferRef pixel_buffer_ = kAbsent;
  BufferRef position_buffer_ = kAbsent;
  BufferRef embedding_buffer_ = kAbsent;
  std::optional<Weights> weights_;
  std::unique_ptr<Executable> executable_;
  std::vector<float> staging_;
  std::array<int, 2> grid_{};  // the rows and columns of the last image, whose positions are still on the device
};

}  // namespace nibble
