#include "backend/cuda/costs.h"

#include <algorithm>

#include "backend/cuda/layout.h"
#include "backend/step.h"
#include "base/numbers.h"

namespace nibble::cuda {
namespace {

constexpr int64_t kWordBytes = 4;
// Work is split only as far as its partial sums fit, so this bounds memory and not what can run.
constexpr int64_t kPartialSumBytes = int64_t{32} << 20;

int64_t step_bytes(const WorkShape& work) {
  const int64_t tables = int64_t{work.limits.sequences} * work.limits.cache_groups;
  // A page that sequences share is in the table of each, so the size of the cache is no bound.
  const int64_t entries = tables * (work.limits.context / kPageTokens + 2);
  const int64_t draws = (work.limits.output_rows + 1) * int64_t{sizeof(TokenDraw)};
  return (3 * int64_t{work.limits.tokens} + 4 * int64_t{work.limits.sequences} + tables + entries) * kWordBytes + draws;
}

}  // namespace

int Costs::column_multiple() const { return kColumnMultiple; }

int64_t Costs::matrix_bytes(const Encoding& encoding) const {
  const int64_t row_scales = has_row_scales(encoding) ? round_up(encoding.rows, kTileRows) * kWordBytes : 0;
  return round_up(all_unit_bytes(encoding) + row_scales, kAllocationAlignment);
}

int64_t Costs::page_bytes(const CacheShape& shape) const {
  return page_elements(shape.kv_heads, shape.head_dim) * (shape.fp8 ? 1 : activation_bytes());
}

int64_t Costs::buffer_bytes(const BufferShape& shape, int tokens) const {
  return int64_t{tokens} * row_stride(shape.width) * (shape.float32 ? kWordBytes : activation_bytes());
}

ScratchSizes Costs::scratch_sizes(const WorkShape& work) const {
  const int64_t tokens = work.limits.tokens;
  const int64_t choices = tokens * work.top_k;
  const int64_t hidden = round_up(work.hidden, kColumnMultiple);
  const int64_t expert_rows = choices * std::max(hidden, work.expert_width);
  const int64_t inputs = std::max(tokens * work.product_cols, expert_rows);
  const int64_t outputs = tokens * round_up(work.product_rows, 8);
  return {.step = step_bytes(work),
          .staged = inputs * activation_bytes(),
          .partial_sums = precision_ == Precision::fast ? kPartialSumBytes : 0,
          .rotation = work.transforms ? std::max(inputs, outputs) * kWordBytes : 0,
          .queries = tokens * (work.q_width + (work.head_dim % 16 == 0 ? 0 : 16 * work.q_heads)) * activation_bytes(),
          .routing = (6 * choices + 4) * kWordBytes,
          .expert_hidden = choices * work.expert_width * activation_bytes(),
          .expert_outputs = choices * hidden * activation_bytes(),
          .logits = int64_t{work.limits.output_rows} * work.vocab * kWordBytes};
}

int64_t Costs::scratch_bytes(const WorkShape& work) const {
  const ScratchSizes sizes = scratch_sizes(work);
  return sizes.step + sizes.staged + sizes.partial_sums + sizes.rotation + sizes.queries + sizes.routing +
         sizes.expert_hidden + sizes.expert_outputs + sizes.logits;
}

}  // namespace nibble::cuda
