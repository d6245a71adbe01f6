#pragma once

#include "backend/cuda/gpu.h"
#include "backend/cuda/ops/all_reduce.h"
#include "backend/cuda/step_upload.h"
#include "backend/cuda/storage.h"

namespace nibble::cuda {

// Pools a step's sequences, and brings the results to the host while the next step runs.
class Pooler {
 public:
  // `all_reduce` is null when there is one rank.
  Pooler(Gpu& gpu, AllReduce* all_reduce, int width, int max_rows);

  void run(const PoolOp& op, const Storage& storage, const UploadedStep& step);
  void fetch(int64_t rows);
  StepOutput output();

 private:
  Gpu& gpu_;
  AllReduce* all_reduce_;
  int64_t row_bytes_;
  std::byte* results_;
  PinnedBytes fetched_;
  int64_t fetched_bytes_ = 0;
  Event done_ = make_event();
};

}  // namespace nibble::cuda
