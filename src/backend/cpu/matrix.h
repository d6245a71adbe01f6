#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/cpu/context.h"

namespace nibble::cpu {

struct CpuMatrix final : Matrix {
  Weights weights;
  int64_t inputs = 0;
  std::vector<int32_t> column_order;
  std::vector<float> bias;
  Transforms transforms;
  CodeTable table{};
  std::shared_ptr<Memory> memory;  // shared by the matrices that were loaded together

  int64_t slabs() const { return ceil_div(weights.rows, kSlabRows); }
  // The columns that it takes from one buffer and gives to another.
  int64_t input_width() const { return inputs - transforms.input.before - transforms.input.after; }
  int64_t output_width() const { return weights.rows - transforms.output.before - transforms.output.after; }

  // Writes a row's `inputs` values.
  void look_up(int64_t row, float* values) const;
};

// The layout of an encoding, with no data yet.
Weights lay_out(const Encoding& encoding);
int64_t stored_bytes(const Encoding& encoding);

// Moves up to kSlabRows rows of packed weights into a zeroed slab.
void pack_slab(const Encoding& encoding, const RowBlock& block, int64_t rows, std::byte* slab);

std::vector<std::unique_ptr<CpuMatrix>> load_matrices(std::span<const MatrixLoad> loads, ThreadPool& pool);

}  // namespace nibble::cpu
