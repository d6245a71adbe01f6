#pragma once

#include <array>
#include <cstdint>

#include "backend/step.h"
#include "backend/vulkan/device/gpu.h"
#include "backend/vulkan/storage.h"

namespace nibble::vulkan {

// Steps that agree in this have the same commands, and the same addresses.
struct StepShape {
  Pass pass = Pass::model;
  int rows = 0;
  int sequences = 0;
  int outputs = 0;
  int lone_rows = 0;  // those that attend one by one
  int tiles = 0;      // of the others
  int context = 0;    // a power of two that no sequence is longer than
  bool has_adapters = false;

  auto operator<=>(const StepShape&) const = default;
};

struct UploadedStep : StepShape {
  bool has_prompts = false;
  StepView view{};
  Address sequence_views = 0;
  Address sequence_of_row = 0;
  Address state_rows = 0;
  Address output_rows = 0;
  Address lone_row_list = 0;
  Address tile_list = 0;
  Address first_draft = 0;
  Address slot_of_row = 0;
};

// Sends all that shaders must know about a step in one copy, and copies the pages that it asks for.
class StepUploader {
 public:
  // With `tiles_prompts`, their rows are listed in PromptTiles.
  StepUploader(Gpu& gpu, const Pool& pool, const StepLimits& limits, int64_t bytes, bool tiles_prompts);

  // Its commands go with the next submission, whose ticket must then be given to sent().
  UploadedStep upload(const Step& step);
  void sent(Ticket ticket) { stagings_[turn_].sent = ticket; }

 private:
  struct Staging {
    Place place;
    Ticket sent = 0;
  };

  Gpu& gpu_;
  const Pool& pool_;
  StepLimits limits_;
  int64_t capacity_;
  bool tiles_prompts_;
  Place device_;
  // They take turns, so that a drafter's short steps can queue up.
  std::array<Staging, 3> stagings_;
  size_t turn_ = 0;
};

}  // namespace nibble::vulkan
