#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "backend/vulkan/costs.h"
#include "backend/vulkan/device/memory.h"

namespace nibble::vulkan {

// A matrix larger than an allocation is cut by rows into several parts.
struct GpuMatrix final : Matrix {
  std::vector<MatrixView> parts;
  int rows = 0;

  const MatrixView& view() const { return parts.front(); }
  int output_width() const { return rows - view().output_rotation.before - view().output_rotation.after; }
};

// Of float32 values.
struct Rows {
  Place place;
  int stride = 0;

  Address address() const { return place.address; }
  Rows from(int64_t row, int64_t column = 0) const { return {place + (row * stride + column) * kWordBytes, stride}; }
};

// The pages are dealt into allocations, each a small pool of its own. Page tables hold addresses, so that shaders never
// learn of that.
struct Pool {
  PoolShape shape;  // of one allocation
  std::vector<Place> allocations;
  std::vector<Place> host_pages;  // of the prefix cache in host memory, each in one piece

  Place page(int number) const { return allocations[number / shape.pages] + number % shape.pages * shape.slot_bytes; }
};

// The memory behind a program's references.
struct Storage {
  std::vector<const GpuMatrix*> matrices;
  std::vector<Address> vectors;
  std::vector<Rows> buffers;

  const GpuMatrix* matrix(MatrixRef ref) const { return ref == kAbsent ? nullptr : matrices[ref]; }
  std::vector<const GpuMatrix*> matrices_of(std::span<const MatrixRef> refs) const {
    std::vector<const GpuMatrix*> found(refs.size());
    std::ranges::transform(refs, found.begin(), [&](MatrixRef ref) { return matrix(ref); });
    return found;
  }
  Address values(VectorRef ref) const { return ref == kAbsent ? 0 : vectors[ref]; }
  HeadNorm norm(const std::optional<Norm>& norm) const {
    return norm ? HeadNorm{values(norm->weight), 1, norm->epsilon} : HeadNorm{};
  }
};

}  // namespace nibble::vulkan
