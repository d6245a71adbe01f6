#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/kernels/launcher.h"

namespace nibble::cuda {

inline constexpr int kMaxStagedPages = 256;

// Pages of the pool, which have a slot in each plane, and a buffer in which they lie whole and in order.
struct StagedPages {
  std::byte* pool = nullptr;
  std::byte* staging = nullptr;
  int64_t slot_bytes = 0;
  int64_t plane_bytes = 0;
  bool gathers = false;  // into the buffer; otherwise they are scattered from it
  std::array<int32_t, kMaxStagedPages> pages{};
};

void stage_pages(Launcher& launcher, const StagedPages& staged, int pages, int planes);

}  // namespace nibble::cuda
