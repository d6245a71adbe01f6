#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/vulkan/device/gpu.h"
#include "backend/vulkan/storage.h"

// The tables of matrices that products read, which are made once for each op.
namespace nibble::vulkan {

// What one dispatch multiplies by, for each of its kinds: siblings, the parts of a matrix, heads, or experts.
struct MatrixSet {
  Address table = 0;
  int entries = 0;  // each of one matrix, or of a pair
  bool paired = false;
  std::vector<int> kinds;
  Address first_present = 0;  // in the table
  int max_rows = 0;
  int max_cols = 0;
  int64_t tiles = 0;           // of all the entries
  int rows = 0;                // side by side
  int width = 0;               // likewise, once any rotation has cut them
  bool reads_in_place = true;  // none has padding, a column order or transforms of its input
  bool shares_input = true;    // all take the same staged rows
  bool rotates_output = false;

  MatrixSet() = default;
  // Views of no rows stand for absent experts.
  MatrixSet(Gpu& gpu, std::span<const MatrixView> views, bool in_pairs = false);
};

// Those of a ProjectOp, in runs that can share a dispatch.
std::vector<MatrixSet> side_by_side(Gpu& gpu, std::span<const GpuMatrix* const> matrices);

// One for each head, which has its own columns of the input and of the output.
MatrixSet by_head(Gpu& gpu, std::span<const GpuMatrix* const> matrices, int input_stride, int output_stride);

// One for each expert, or null.
MatrixSet by_expert(Gpu& gpu, std::span<const GpuMatrix* const> matrices);

// Without gates, `ups` serves as both. Pairs run in one dispatch, which takes matrices that agree.
struct GatedSets {
  std::optional<MatrixSet> gates;
  MatrixSet ups;
  std::optional<MatrixSet> pairs;
};

GatedSets gated(Gpu& gpu, const GpuMatrix* gate, const GpuMatrix& up);
GatedSets gated_experts(Gpu& gpu, std::span<const GpuMatrix* const> gates, std::span<const GpuMatrix* const> ups);

}  // namespace nibble::vulkan
