#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace nibble::cuda {

// The tensor cores' operands lie in shared memory as panels of 64 bf16 columns, whose rows are swizzled in groups of 8.
inline constexpr int kPanelCols = 64;
inline constexpr int kPanelRowBytes = 2 * kPanelCols;
inline constexpr int kPanelAlignment = 8 * kPanelRowBytes;

// A CUtensorMap, which tells Hopper's copy engine (TMA) how to fetch and swizzle a panel.
struct alignas(64) TensorMap {
  std::array<uint64_t, 16> opaque{};
};

// Pages of rows of bf16 values. Strides are in elements. What lies outside reads as zero.
struct PagedRows {
  std::byte* data = nullptr;
  int width = 0;
  int rows = 0;
  int row_stride = 0;
  int pages = 1;
  int page_stride = 0;
};

TensorMap map_panels(const PagedRows& source, int panel_rows);

}  // namespace nibble::cuda
