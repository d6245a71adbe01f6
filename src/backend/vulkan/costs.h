#pragma once

#include <cstdint>

#include "backend/backend.h"
#include "backend/vulkan/shaders/args.h"

namespace nibble::vulkan {

inline constexpr int64_t kWordBytes = 4;
inline constexpr int kColumnMultiple = 64;
inline constexpr int kAlignment = 256;  // of every allocation's address
// Products take a step's rows in waves of at most so many, which bounds their scratch memory and their time.
inline constexpr int kMaxWaveRows = 2048;

// Buffers are float32 at both precisions, and their rows start on a piece.
constexpr int row_stride(int64_t width) { return static_cast<int>(round_up(width, 4)); }
constexpr int head_stride(int head_dim) { return static_cast<int>(round_up(head_dim, 16)); }

// Of kTileRows rows: their codes, scales and zero points.
inline int64_t tile_bytes(const Encoding& encoding) { return kTileRows * encoding.bytes_per_row(); }

// The areas of a backend's scratch memory, in bytes.
struct ScratchSizes {
  int64_t step = 0;            // rows, sequences and page tables
  int64_t staged = 0;          // a product's input, normalized and in column order
  int64_t partial_sums = 0;    // of products and attention that are split, and rows that are yet to be combined
  int64_t mixer = 0;           // attention's prepared queries, or a recurrent layer's convolved rows
  int64_t query_scales = 0;    // one for each of those queries; and as much again counts their splits
  int64_t latents = 0;         // latent attention's absorbed queries, and then its results
  int64_t routing = 0;         // for each of four lists: experts, weights, sorted choices and blocks
  int64_t expert_hidden = 0;   // a row for each choice of an expert
  int64_t expert_outputs = 0;  // likewise
  int64_t logits = 0;
  int64_t sampling = 0;       // what the rows want back
  int64_t joined_logits = 0;  // all the ranks' parts, side by side
};

class Costs final : public DeviceCosts {
 public:
  explicit Costs(Precision precision) : precision_(precision) {}

  int column_multiple() const override { return kColumnMultiple; }
  CodeKind decoded_codes() const override { return precision_ == Precision::fast ? CodeKind::bf16 : CodeKind::f32; }
  int64_t matrix_bytes(const Encoding& encoding) const override;
  int64_t page_bytes(const KvCache& cache) const override;
  int64_t buffer_bytes(const BufferShape& shape, int tokens) const override;
  int64_t scratch_bytes(const WorkShape& work, const StepLimits& limits) const override;

  ScratchSizes scratch_sizes(const WorkShape& work, const StepLimits& limits, int64_t max_allocation) const;

 private:
  Precision precision_;
};

}  // namespace nibble::vulkan
