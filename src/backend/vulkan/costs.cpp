#include "backend/vulkan/costs.h"

#include <algorithm>

namespace nibble::vulkan {
namespace {

// Work is split only as far as its partial sums fit, and waves shrink to fit, so this does not bound what can run.
constexpr int64_t kPartialSumBytes = int64_t{64} << 20;
constexpr int64_t kUsualSplits = 16;
// For each row, beside a mask. More make the area grow.
constexpr int64_t kUsualEditBytes = 16 << 10;

int64_t step_bytes(const StepLimits& limits) {
  const int64_t row_bytes =
      int64_t{sizeof(RowView) + sizeof(SequenceView) + sizeof(PromptTile)} + (5 + limits.cache_groups) * kWordBytes;
  return kAlignment + limits.tokens * row_bytes + limits.table_entries * int64_t{sizeof(Address)};
}

}  // namespace

int64_t Costs::matrix_bytes(const Encoding& encoding) const {
  return round_up(ceil_div(encoding.rows, kTileRows) * tile_bytes(encoding), kAlignment);
}

int64_t Costs::page_bytes(const KvCache& cache) const {
  const int64_t element_bytes = cache.fp8 ? 1 : precision_ == Precision::fast ? 2 : 4;
  return element_bytes * cache.rows_for_a_token() * kPageTokens * head_stride(cache.head_dim);
}

int64_t Costs::buffer_bytes(const BufferShape& shape, int tokens) const {
  return kWordBytes * shape.rows(tokens) * row_stride(shape.width);
}

ScratchSizes Costs::scratch_sizes(const WorkShape& work, const StepLimits& limits, int64_t max_allocation) const {
  const int64_t tokens = limits.tokens;
  const int64_t wave = std::min(limits.tokens, kMaxWaveRows);
  const int64_t choices = wave * work.top_k;
  const int64_t staged_bytes = precision_ == Precision::fast ? 2 : 4;
  const LatentMath& latent = work.latent;
  const int64_t widest_input =
      std::max(work.product_cols * std::max(work.top_k, 1),
               latent.heads * round_up(std::max(latent.rank, latent.free_dim), kColumnMultiple));
  const int64_t inputs =
      std::max({wave * work.product_cols, choices * work.expert_width, wave * latent.heads * latent.rank});
  const int64_t widest_output =
      8 + std::max({work.product_rows, int64_t{work.vocab}, int64_t{work.q_width} + 8 * work.q_heads,
                    work.top_k * (8 + 2 * std::max<int64_t>(work.expert_width, work.hidden))});
  const int64_t queries = std::max(work.q_width + (work.head_dim % 16 == 0 ? 0 : 16 * work.q_heads),
                                   latent.heads * head_stride(latent.cached_dim()));
  const int64_t convolved = work.recurrent.channels() + 2 * work.recurrent.value_heads;
  return {
      .step = step_bytes(limits),
      .staged = std::max(inputs * staged_bytes, std::min<int64_t>(tokens, 4) * widest_input * kWordBytes),
      .partial_sums =
          std::max(std::min({kUsualSplits * tokens * widest_output * kWordBytes, kPartialSumBytes, max_allocation}),
                   widest_output * kWordBytes),
      // A tile of queries may reach past the last.
      .mixer = std::max((tokens * queries + int64_t{16} * kPromptTile) * staged_bytes, tokens * convolved * kWordBytes),
      .query_scales = tokens * std::max(work.q_heads, latent.heads) * kWordBytes,
      .latents = tokens * latent.heads * latent.rank * kWordBytes,
      .routing = round_up((choices + 3 * int64_t{work.experts + 2}) * kWordBytes, kAlignment),
      .expert_hidden = choices * row_stride(work.expert_width) * kWordBytes,
      .expert_outputs = choices * row_stride(work.hidden) * kWordBytes,
      .logits = int64_t{limits.output_rows} * std::max(work.vocab, work.pooled_width) * kWordBytes,
      .sampling = int64_t{limits.output_rows} * (work.whole_vocab / 8 + kUsualEditBytes),
      .joined_logits =
          work.whole_vocab == work.vocab ? 0 : int64_t{limits.output_rows} * work.whole_vocab * kWordBytes};
}

int64_t Costs::scratch_bytes(const WorkShape& work, const StepLimits& limits) const {
  const ScratchSizes sizes = scratch_sizes(work, limits, kPartialSumBytes);
  return sizes.step + sizes.staged + sizes.partial_sums + sizes.mixer + 2 * sizes.query_scales + sizes.latents +
         4 * sizes.routing + sizes.expert_hidden + sizes.expert_outputs + sizes.logits + sizes.sampling +
         sizes.joined_logits;
}

}  // namespace nibble::vulkan
