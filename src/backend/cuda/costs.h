#pragma once

#include <cstdint>

#include "backend/backend.h"

namespace nibble::cuda {

// The areas of a backend's scratch memory, in bytes.
struct ScratchSizes {
  int64_t step = 0;            // tokens, sequences and page tables
  int64_t staged = 0;          // a product's input, normalized and in column order
  int64_t partial_sums = 0;    // of products and attention that are split between blocks
  int64_t rotation = 0;        // rows on their way through a transform
  int64_t mixer = 0;           // attention's prepared queries, or a recurrent layer's chunks
  int64_t routing = 0;         // the experts chosen, and the tokens grouped by them
  int64_t expert_hidden = 0;   // a row for each choice of an expert
  int64_t expert_outputs = 0;  // likewise
  int64_t logits = 0;
  int64_t sampling = 0;       // what the rows want back
  int64_t joined_logits = 0;  // all the ranks' parts, side by side
};

class Costs final : public DeviceCosts {
 public:
  explicit Costs(Precision precision) : precision_(precision) {}

  int column_multiple() const override;
  CodeKind decoded_codes() const override { return precision_ == Precision::fast ? CodeKind::bf16 : CodeKind::f32; }
  int64_t matrix_bytes(const Encoding& encoding) const override;
  int64_t page_bytes(const KvCache& cache) const override;
  int64_t buffer_bytes(const BufferShape& shape, int tokens) const override;
  int64_t scratch_bytes(const WorkShape& work, const StepLimits& limits) const override;

  ScratchSizes scratch_sizes(const WorkShape& work, const StepLimits& limits) const;

 private:
  int64_t activation_bytes() const { return precision_ == Precision::fast ? 2 : 4; }

  Precision precision_;
};

}  // namespace nibble::cuda
