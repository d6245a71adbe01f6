#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/cuda/kernels/views.h"

// Products on the CPU with a matrix in the GPU's layout, so that one copy of an expert serves both. They are in
// float32. Every pointer of these views is a host address.
namespace nibble::cuda {

// The floats that an input row takes, once it is in the order in which the matrix's codes lie.
constexpr int arranged_floats(const MatrixView& matrix) { return matrix.units_per_tile() * kColumnMultiple; }

void arrange_input(const MatrixView& matrix, const float* input, float factor, float* arranged);

inline constexpr int kMaxHostRows = 4;
using TileResults = std::array<std::array<float, kTileRows>, kMaxHostRows>;

using TileProduct = TileResults(const MatrixView& matrix, int tile, std::span<const float* const> inputs);

// One for each of this processor's instruction sets, with the quickest last.
std::vector<TileProduct*> supported_tile_products();

// One tile's results for up to kMaxHostRows arranged inputs, with any bias. Those past the matrix's rows are not valid.
TileResults multiply_tile(const MatrixView& matrix, int tile, std::span<const float* const> inputs,
                          TileProduct* product);

}  // namespace nibble::cuda
