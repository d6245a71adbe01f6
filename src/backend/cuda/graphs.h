#pragma once

#include <array>
#include <map>

#include "backend/cuda/gpu.h"
#include "base/function_ref.h"

namespace nibble::cuda {

// CUDA graphs. Records the launches of each shape of step, and replays them. What it does depends only on the steps so
// far, so every rank records and replays together, as NCCL requires.
class Graphs {
 public:
  using Shape = std::array<int, 8>;

  // Drafts can give steps thousands of shapes, and each graph takes memory. Plain decoding has a few dozen.
  bool has_room_for(const Shape& shape) const { return graphs_.size() < kMaxShapes || graphs_.contains(shape); }
  // `recorded` is called between making a graph and its first launch.
  void run(cudaStream_t stream, const Shape& shape, FunctionRef<void()> launches, FunctionRef<void()> recorded);

 private:
  static constexpr size_t kMaxShapes = 256;

  std::map<Shape, Owned<cudaGraphExec_t, cudaGraphExecDestroy>> graphs_;
};

}  // namespace nibble::cuda
