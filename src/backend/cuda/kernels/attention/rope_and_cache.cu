#include <algorithm>

#include "backend/cuda/kernels/attention/head_preparer.cuh"
#include "backend/cuda/kernels/attention/tiles.cuh"

// QK norms and RoPE: writes the queries and the cache. A block takes one row, or some of its heads.
namespace nibble::cuda {
namespace {

constexpr int kThreads = 256;

struct PrepareArgs {
  Attention attention;
  bool decoding_too = false;
};

constexpr int prepared_heads(const AttentionMath& math) {
  return math.q_heads + (math.kv_source == KvSource::other_layer ? 0 : 2 * math.kv_heads);
}

template <int kDims>
__global__ void __launch_bounds__(kThreads) prepare_heads_kernel(const __grid_constant__ PrepareArgs args) {
  using Preparer = HeadPreparer<kDims>;
  __shared__ Preparer preparer;
  allow_next_kernel();
  warm_arguments(args);
  const Attention& attention = args.attention;
  const AttentionMath& math = attention.math;
  const int row = static_cast<int>(blockIdx.x);
  const int sequence = attention.step.sequence_of_row[row];
  const SequenceView view = attention.step.sequences[sequence];
  if (view.rows == 0 || (sequence < attention.step.decoding && !args.decoding_too)) return await_earlier_kernels();
  const int position = view.first_position + row - view.first_row;
  preparer.set_up(attention, row, position);
  __syncthreads();

  const int stride = head_stride(math.head_dim);
  const int heads = prepared_heads(math);
  const int teams = static_cast<int>(gridDim.y) * Preparer::teams();
  for (int index = static_cast<int>(blockIdx.y) * Preparer::teams() + Preparer::team(); index < heads; index += teams) {
    const int kv_index = index - math.q_heads;
    const HeadKind kind = kv_index < 0 ? HeadKind::query : kv_index % 2 == 0 ? HeadKind::key : HeadKind::value;
    const HeadPages pages(attention, sequence, max(kv_index, 0) / 2);
    const int64_t slot = pages.slot_index(attention, pages.table[position / kPageTokens], kind, position % kPageTokens);
    await_earlier_kernels();
    Octet values[Preparer::kOctets];
    preparer.prepare(attention, kind, kv_index < 0 ? index : kv_index / 2, row, values);
    if (kind != HeadKind::query) {
      Preparer::cache(attention, kind, slot, values);
      continue;
    }
#pragma unroll
    for (int octet = 0; octet < Preparer::kOctets; ++octet) {
      const int dim = Preparer::first_dim(octet);
      if (dim < stride) values[octet].store(attention.queries, row, index * stride + dim);
    }
  }
}

}  // namespace

void prepare_heads(Launcher& launcher, const Attention& attention, bool decoding_too) {
  with_head_tiling(attention.math.head_dim, [&]<class Tiling>(Tiling) {
    // Each head is a trip to memory, so the heads of a few rows all go at once.
    const int rounds = divide_up(prepared_heads(attention.math), kThreads / HeadPreparer<Tiling::kDims>::kTeamLanes);
    const int row_blocks = std::clamp(2 * launcher.limits().multiprocessors / attention.step.rows, 1, rounds);
    launcher.launch(prepare_heads_kernel<Tiling::kDims>, {dim3(attention.step.rows, row_blocks), kThreads},
                    PrepareArgs{attention, decoding_too});
  });
}

}  // namespace nibble::cuda
