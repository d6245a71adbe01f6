#include "backend/cuda/kernels/heads.cuh"

// Preparing heads, and float32 attention. In both, a warp takes one head of one row.
namespace nibble::cuda {
namespace {

constexpr int kWarps = 8;

struct PrepareArgs {
  Attention attention;
  int heads = 0;  // queries, then keys, then values
  bool decoding_too = false;
};

__global__ void __launch_bounds__(kWarps* kWarpLanes) prepare_heads_kernel(const __grid_constant__ PrepareArgs args) {
  begin_kernel();
  const Attention& attention = args.attention;
  const AttentionMath& math = attention.math;
  const int row = static_cast<int>(blockIdx.x);
  const int index = static_cast<int>(blockIdx.y) * kWarps + warp_index();
  const int sequence = attention.step.sequence_of_row[row];
  const SequenceView view = attention.step.sequences[sequence];
  if (index >= args.heads || view.rows == 0 || (sequence < attention.step.decoding && !args.decoding_too)) return;
  const int position = view.first_position + row - view.first_row;

  HeadPreparer head(attention, &as<float>(dynamic_shared()) + warp_index() * math.head_dim);
  if (index < math.q_heads) {
    head.prepare(HeadKind::query, index, row, position);
    for (int dim = lane_index(); dim < head_stride(math.head_dim); dim += kWarpLanes) {
      store(attention.queries, row, index * head_stride(math.head_dim) + dim, head[dim]);
    }
    return;
  }
  const HeadKind kind = index - math.q_heads < math.kv_heads ? HeadKind::key : HeadKind::value;
  const int kv_head = (index - math.q_heads) % math.kv_heads;
  const int page = page_table(attention, sequence)[position / kPageTokens];
  const int64_t slot = slot_index(math, page, kv_head, kind, position % kPageTokens);
  head.prepare(kind, kv_head, row, position);
  for (int dim = lane_index(); dim < head_stride(math.head_dim); dim += kWarpLanes) {
    write_cache(attention.cache, kind, slot + dim, head[dim]);
  }
}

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
  const int32_t* pages = page_table(attention, sequence);

  float most = kLowestScore;
  // Over thousands of keys, float32 sums would drift by more than anything else on this path.
  double total = 0;
  double sums[kLaneDims] = {};
  for (int seen = math.mask.first_visible(position); seen <= position; ++seen) {
    const int64_t key = slot_index(math, pages[seen / kPageTokens], kv_head, HeadKind::key, seen % kPageTokens);
    const int64_t value = slot_index(math, pages[seen / kPageTokens], kv_head, HeadKind::value, seen % kPageTokens);
    float score = 0;
    for (int dim = lane_index(); dim < math.head_dim; dim += kWarpLanes) {
      score += load(attention.queries, row, head * head_stride(math.head_dim) + dim) *
               read_cache(attention.cache, key + dim);
    }
    score = warp_sum(score) * score_factor(attention);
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

void prepare_heads(Launcher& launcher, const Attention& attention, bool decoding_too) {
  const AttentionMath& math = attention.math;
  const int heads = math.q_heads + (math.kv_source == KvSource::other_layer ? 0 : 2 * math.kv_heads);
  launcher.launch(
      prepare_heads_kernel,
      {dim3(attention.step.rows, divide_up(heads, kWarps)), kWarps * kWarpLanes, kWarps * math.head_dim * 4},
      PrepareArgs{attention, heads, decoding_too});
}

void attend_plain(Launcher& launcher, const Attention& attention) {
  const dim3 blocks(attention.step.rows, divide_up(attention.math.q_heads, kWarps));
  launcher.launch(attend_plain_kernel, {blocks, kWarps * kWarpLanes}, attention);
}

}  // namespace nibble::cuda
