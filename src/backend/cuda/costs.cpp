#include "backend/cuda/costs.h"

#include <algorithm>

#include "backend/cuda/kernels/lora/tiles.h"
#include "backend/cuda/kernels/recurrent/chunk_layout.h"
#include "backend/cuda/kernels/step_view.h"
#include "base/numbers.h"

namespace nibble::cuda {
namespace {

constexpr int64_t kWordBytes = 4;
// Work is split only as far as its partial sums fit, so this bounds memory and not what can run.
constexpr int64_t kPartialSumBytes = int64_t{32} << 20;
// For each row, beside a mask. More make the area grow.
constexpr int64_t kUsualEditBytes = 16 << 10;

int64_t step_bytes(const StepLimits& limits) {
  const int64_t sequence_words =
      int64_t{limits.sequences + 1} * (int64_t{sizeof(SequenceView)} / kWordBytes + limits.cache_groups);
  const int64_t tiles = limits.tokens / kLoraTileRows + limits.sequences;
  return (2 + (6 + kPlaceWords) * int64_t{limits.tokens} + sequence_words + limits.table_entries) * kWordBytes +
         tiles * int64_t{sizeof(LoraTile)};
}

}  // namespace

int Costs::column_multiple() const { return kColumnMultiple; }

int64_t Costs::matrix_bytes(const Encoding& encoding) const {
  const int64_t row_scales = has_row_scales(encoding) ? round_up(encoding.rows, kTileRows) * kWordBytes : 0;
  return round_up(all_unit_bytes(encoding) + row_scales, kAllocationAlignment);
}

int64_t Costs::page_bytes(const KvCache& cache) const {
  return page_elements(cache) * (cache.fp8 ? 1 : activation_bytes());
}

int64_t Costs::buffer_bytes(const BufferShape& shape, int tokens) const {
  return shape.rows(tokens) * row_stride(shape.width) * (shape.float32 ? kWordBytes : activation_bytes());
}

ScratchSizes Costs::scratch_sizes(const WorkShape& work, const StepLimits& limits) const {
  const int64_t tokens = limits.tokens;
  const int64_t choices = tokens * work.top_k;
  const int64_t hidden = round_up(work.hidden, kColumnMultiple);
  const int64_t expert_rows = choices * std::max(hidden, work.expert_width);
  const int64_t inputs = std::max(tokens * work.product_cols, expert_rows);
  const int64_t outputs = tokens * round_up(work.product_rows, 8);
  const int queries = work.q_width + (work.head_dim % 16 == 0 ? 0 : 16 * work.q_heads);
  const int absorbed = work.latent.heads * head_stride(work.latent.cached_dim());
  const int chunks = ChunkLayout::chunks_for(limits.tokens, std::min(limits.sequences, limits.tokens / 2));
  return {.step = step_bytes(limits),
          .staged = inputs * activation_bytes(),
          .partial_sums = precision_ == Precision::fast ? kPartialSumBytes : 0,
          .rotation = work.transforms ? std::max(inputs, outputs) * kWordBytes : 0,
          .mixer = std::max(tokens * std::max(queries, absorbed) * activation_bytes(),
                            precision_ == Precision::fast ? chunks * ChunkLayout(work.recurrent).bytes : 0),
          .routing = (6 * choices + 4) * kWordBytes,
          .expert_hidden = choices * work.expert_width * activation_bytes(),
          .expert_outputs = choices * hidden * activation_bytes(),
          .logits = int64_t{limits.output_rows} * work.vocab * kWordBytes,
          .sampling = int64_t{limits.output_rows} * (work.whole_vocab / 8 + kUsualEditBytes),
          .joined_logits =
              work.whole_vocab == work.vocab ? 0 : int64_t{limits.output_rows} * work.whole_vocab * kWordBytes};
}

int64_t Costs::scratch_bytes(const WorkShape& work, const StepLimits& limits) const {
  const ScratchSizes sizes = scratch_sizes(work, limits);
  return sizes.step + sizes.staged + sizes.partial_sums + sizes.rotation + sizes.mixer + sizes.routing +
         sizes.expert_hidden + sizes.expert_outputs + sizes.logits + sizes.sampling + sizes.joined_logits;
}

}  // namespace nibble::cuda
