#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/cuda/kernels/views.h"

// Products on the CPU with a matrix in the GPU's layout, so that one copy of an expert serves both. Every
// pointer of these views is a host address.
namespace nibble::cuda {

// The floats that an input row takes, once it is in the order in which the matrix's codes lie.
constexpr int arranged_floats(const MatrixView& matrix) { return matrix.units_per_tile() * kColumnMultiple; }

void arrange_input(const MatrixView& matrix, const float* input, float factor, float* arranged);

// The inverse of a matrix's column order, or empty if it has none.
std::vector<int32_t> columns_of_inputs(const MatrixView& matrix);
// Puts the inputs from `first` on into an arranged row, whose padding must be zero already.
void arrange_part(const MatrixView& matrix, std::span<const int32_t> column_of_input, int first,
                  std::span<const float> values, float* arranged);

// A unit's part of an arranged row, in int16. Integer codes multiply it in half the instructions.
struct alignas(64) RoundedUnit {
  std::array<uint32_t, kColumnMultiple / 2> pairs;
  float scale;
};

constexpr bool takes_rounded_input(CodeKind codes) { return codes == CodeKind::int4 || codes == CodeKind::int8; }

inline constexpr int kMaxHostRows = 4;
using TileResults = std::array<std::array<float, kTileRows>, kMaxHostRows>;

// One tile's results for up to kMaxHostRows inputs, with any bias. Those past the matrix's rows are not valid. `next`
// is what the thread will read after this tile, which is fetched meanwhile.
template <class Input>
using TileProduct = TileResults(const MatrixView& matrix, int tile, std::span<const Input* const> inputs,
                                const std::byte* next);

struct TileKernels {
  TileProduct<float>* multiply;
  TileProduct<RoundedUnit>* multiply_rounded;
  void (*round)(const float* arranged, std::span<RoundedUnit> units);
};

// For each of this processor's instruction sets, with the quickest last.
std::vector<TileKernels> supported_tile_kernels();

}  // namespace nibble::cuda
