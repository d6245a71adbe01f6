#pragma once

#include <span>

#include "backend/cuda/gpu.h"
#include "backend/step.h"

namespace nibble::cuda {

// The prefix cache's pages in pinned host memory. They pass through a buffer on the GPU, so that the copy engines move
// them whole and leave the multiprocessors to the step.
class HostPages {
 public:
  HostPages(Gpu& gpu, const PoolShape& shape, std::byte* pool, int pages);

  // First in every step. Its saves run beside it, and the next step waits for them.
  void save(const Step& step);
  void load(const Step& step);

 private:
  // One direction.
  struct Lane {
    Launcher launcher;
    std::byte* staging = nullptr;
    bool saves = false;
  };

  Lane open_lane(cudaStream_t stream, bool saves);
  void move(Lane& lane, std::span<const PageMove> moves) const;
  void copy(const Lane& lane, std::span<const PageMove> moves) const;
  void await_saves();

  Gpu& gpu_;
  PoolShape shape_;
  std::byte* pool_;
  int64_t page_bytes_ = shape_.planes * shape_.slot_bytes;
  int staged_pages_;
  PinnedBytes host_;
  Stream side_stream_ = make_stream();
  Lane saving_ = open_lane(side_stream_.get(), true);
  Lane loading_ = open_lane(gpu_.stream(), false);
  Event written_ = make_event();
  Event saved_ = make_event();
  bool saves_run_ = false;
};

}  // namespace nibble::cuda
