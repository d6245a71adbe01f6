#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/vulkan/device/gpu.h"
#include "backend/vulkan/module.h"
#include "backend/vulkan/storage.h"

namespace nibble::vulkan {

// The specialization constants that decode a matrix, which MatrixView::kind holds.
struct MatrixKind {
  int codes = 0;
  int has_zeros = 0;
  int piece_groups = 1;

  static MatrixKind of(int kind) { return {kind & 7, kind >> 3 & 1, kind >> 4}; }
  int packed() const { return codes | has_zeros << 3 | piece_groups << 4; }
  int piece_cols() const { return std::max(8, 8 * kPieceBytes / code_bits(static_cast<CodeKind>(codes))); }
};

// Lays matrices out in tiles. The host's threads fill one staging buffer while the GPU empties the other.
class MatrixLoader {
 public:
  MatrixLoader(Gpu& gpu, ThreadPool& pool, ForEach for_each) : gpu_(gpu), pool_(pool), for_each_(for_each) {}
  ~MatrixLoader() { gpu_.drain(); }
  MatrixLoader(const MatrixLoader&) = delete;
  MatrixLoader& operator=(const MatrixLoader&) = delete;

  std::vector<std::unique_ptr<GpuMatrix>> load(std::span<const MatrixLoad> loads);

 private:
  struct Part;
  struct Slice;

  struct Staging {
    Allocation memory;
    int64_t bytes = 0;
    Ticket sent = 0;
  };

  template <class T>
  Address upload_once(std::span<const T> values);
  MatrixView describe(const MatrixLoad& load);
  void place(std::span<Part> parts);
  void send(std::span<Slice> slices, int64_t bytes);

  Gpu& gpu_;
  ThreadPool& pool_;
  ForEach for_each_;
  std::map<std::string, Address> uploaded_;  // by their bytes, so that equal column orders have one address
  std::array<Staging, 2> stagings_;
  size_t turn_ = 0;
};

}  // namespace nibble::vulkan
