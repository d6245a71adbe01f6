#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "backend/cuda/kernels/launcher.h"
#include "backend/cuda/kernels/views.h"

namespace nibble::cuda {

inline constexpr int kMaxSiblings = 4;
inline constexpr int kMaxGemvRows = 8;

// Blocks first_block[job] up to first_block[job + 1] work on a job.
using JobBlocks = std::array<int, kMaxSiblings + 1>;

// Rows that chose the same expert: `count` entries of Routing::sorted_rows, from `first`.
struct RowTile {
  int32_t expert = 0;
  int32_t first = 0;
  int32_t count = 0;
};

// In a routed product each row is one of a token's choices, and has a matrix of its own.
struct Routing {
  int32_t* expert_of_row = nullptr;  // negative if there is nothing to do
  // These exist only once the rows have been grouped.
  int32_t* sorted_rows = nullptr;
  RowTile* tiles = nullptr;
  int32_t* tile_count = nullptr;
  int tile_rows = 0;
  int most_tiles = 0;
};

// What a product multiplies by: siblings whose results lie side by side, or a pair whose results are gate and value.
// Siblings, and an expert's pair, have one layout and column order.
struct Matrices {
  // In a routed product, these only bound the experts' sizes.
  std::array<MatrixView, kMaxSiblings> views;
  std::array<int, kMaxSiblings> first_col{};
  int count = 0;
  bool paired = false;
  bool mixed_layouts = false;
  bool alike = false;  // the experts have the same columns
  std::array<const MatrixView*, 2> by_expert{};
  Routing routing;

  constexpr bool routed() const { return by_expert[0] != nullptr; }
  constexpr int jobs() const { return paired ? 1 : count; }
  constexpr const MatrixView& view(int index, int expert) const {
    return routed() ? by_expert[index][expert] : views[index];
  }
};

struct ProductInput {
  Rows rows;
  NormView norm;
  const int32_t* row_map = nullptr;  // the input row of each row of the product
  int repeats = 1;                   // without a map, how many rows of the product share an input row
  bool staged = false;               // already transformed, and in column order
  // If not null, each row has been quantized to codes like the matrix's, two to a bf16 element, and has a scale here.
  const float* scales = nullptr;

  constexpr int source_row(int row) const { return row_map != nullptr ? row_map[row] : row / repeats; }
};

// The leading columns of the input that hold values. The rest must be taken as zero.
constexpr int input_width(const ProductInput& input, const MatrixView& matrix) {
  if (input.scales != nullptr) return matrix.cols / 2;
  return input.staged && matrix.column_order != nullptr ? matrix.cols : matrix.inputs;
}

enum class OutputMode : uint8_t {
  store,
  accumulate,
  gate,  // the output already holds the gate that goes with this value
};

struct ProductOutput {
  Rows rows;
  OutputMode mode = OutputMode::store;
  Gating gating;
  const float* row_factors = nullptr;  // multiply each row, before its bias
};

struct Product {
  Matrices matrices;
  ProductInput input;
  ProductOutput output;
  int rows = 0;
};

// Memory for the partial sums of work that is split between blocks.
struct PartialSums {
  static constexpr int kCounters = 8192;

  float* data = nullptr;
  int64_t capacity = 0;          // in floats
  uint32_t* counters = nullptr;  // zero between kernels
};

// Writes a product's input as its first matrix needs it: normalized, transformed, in column order and padded with
// zeros. `work` has room for the float32 rows, and is needed only by a transform.
void stage_input(Launcher& launcher, const Product& product, const Rows& staged, const Rows& work);

// Likewise without a transform, but in the matrix's own 8-bit codes, with a scale for each row.
void quantize_input(Launcher& launcher, const Product& product, const Rows& staged, float* scales);

// Applies the first matrix's output rotation to float32 `sums`, which it overwrites, and hands them to the output.
void rotate_output(Launcher& launcher, const Product& product, const Rows& sums);

// In float32, on a staged input.
void multiply_plain(Launcher& launcher, const Product& product);

// A routed product with no more columns than this always fits the gemv.
inline constexpr int kMaxRoutedGemvCols = 24576;

// For a few rows, or routed rows taken one by one. It normalizes and orders its own input.
bool gemv_fits(const GpuLimits& limits, const Product& product);
// What a gemv may read before the kernel before it has ended, because an earlier gemv has already waited for it.
struct Settled {
  bool routing = false;
  bool input = false;
};
// `next` are the weights of the gemv that is expected to follow, or empty. The launch is held.
void multiply_gemv(Launcher& launcher, const Product& product, Settled settled, std::span<const std::byte> next);

// The tile height that suits so many rows for each of these matrices.
int gemm_tile_rows(const GpuLimits& limits, const Matrices& matrices, int rows);
// Whether the 8-bit tensor cores could take the product's input quantized, and it has enough rows to gain.
bool gains_from_quantized_input(const GpuLimits& limits, const Product& product);
// For any number of rows, which must be bf16 or quantized, in column order and without a norm. Routed rows must be
// grouped.
void multiply_gemm(Launcher& launcher, const Product& product, const PartialSums& partial_sums);

}  // namespace nibble::cuda
