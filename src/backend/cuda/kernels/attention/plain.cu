#include "backend/cuda/kernels/attention/heads.cuh"

// Attention in float32. A warp takes one head of one row.
namespace nibble::cuda {
namespace {

constexpr int kWarps = 8;

__global__ void __launch_bounds__(kWarps* kWarpLanes) attend_plain_kernel(const __grid_constant__ Attention attention) {
  constexpr int kLaneDims = kMaxHeadDim / kWarpLanes;
  begin_kernel();
  const AttentionMath& math = attention.math;
  const int row = static_cast<int>(blockIdx.x);
  const int head = static_cast<int>(blockIdx.y) * kWarps + warp_index();
  const int sequence = attention.step.sequence_of_row[row];
  const SequenceView view = attention.step.sequences[sequence];
  if (head >= math.q_heads || view.rows == 0) return;
  const int position = view.first_position + row - view.first_row;
  const int kv_head = head / (math.q_heads / math.kv_heads);
  const HeadPages pages(attention, sequence, kv_head);

  float most = kLowestScore;
  // Over thousands of keys, float32 sums would drift by more than anything else on this path.
  double total = 0;
  double sums[kLaneDims] = {};
  const int last = last_visible(attention, view, position);
  for (int seen = math.mask.first_visible(position); seen <= last; ++seen) {
    const int64_t key = pages.slot_index(attention, pages.table[seen / kPageTokens], HeadKind::key, seen % kPageTokens);
    const int64_t value = attention.cache.latent ? key
                                                 : pages.slot_index(attention, pages.table[seen / kPageTokens],
                                                                    HeadKind::value, seen % kPageTokens);
    float score = 0;
    for (int dim = lane_index(); dim < math.head_dim; dim += kWarpLanes) {
      score += load(attention.queries, row, head * head_stride(math.head_dim) + dim) *
               read_cache(attention.cache, key + dim);
    }
    score = capped(warp_sum(score) * score_factor(attention), score_cap(attention));
    const float decay = exp2f(most - fmaxf(most, score));
    most = fmaxf(most, score);
    const float weight = exp2f(score - most);
    total = total * decay + weight;
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) {
      const int dim = i * kWarpLanes + lane_index();
      if (dim < math.head_dim) sums[i] = sums[i] * decay + weight * read_cache(attention.cache, value + dim);
    }
  }
  const float factor = output_factor(attention, head, most, static_cast<float>(total));
#pragma unroll
  for (int i = 0; i < kLaneDims; ++i) {
    const int dim = i * kWarpLanes + lane_index();
    if (dim < math.head_dim) write_output(attention, row, head, dim, static_cast<float>(sums[i]) * factor);
  }
}

}  // namespace

void attend_plain(Launcher& launcher, const Attention& attention) {
  const dim3 blocks(attention.step.rows, divide_up(attention.math.q_heads, kWarps));
  launcher.launch(attend_plain_kernel, {blocks, kWarps * kWarpLanes}, attention);
}

}  // namespace nibble::cuda
