#pragma once

#include "backend/cuda/kernels/launcher.h"
#include "backend/cuda/kernels/views.h"

// Kernels that run outside any step.
namespace nibble::cuda {

// Some rows as a MatrixSource gave them, the first of which starts a tile.
struct StoredRows {
  const std::byte* codes = nullptr;
  const std::byte* scales = nullptr;
  const std::byte* zeros = nullptr;
  ScaleKind scale_kind = ScaleKind::none;
  int groups = 0;  // in a row
  int first_row = 0;
  int rows = 0;
};

// Writes those rows' tiles, and their row scales. A tile's rows beyond the matrix repeat its last.
void repack(Launcher& launcher, const StoredRows& stored, const MatrixView& matrix);

// What the code that runs on this GPU was compiled for, such as 80 or 90.
int code_architecture();

// Reads the memory, as fast as it can be read, and changes nothing.
void read_through(Launcher& launcher, std::byte* data, int64_t bytes);

}  // namespace nibble::cuda
