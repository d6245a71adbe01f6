#include <algorithm>

#include "backend/cuda/kernels/gemm/gemm.h"
#include "backend/cuda/kernels/gemm/product_io.cuh"

// The second half of split-K: adds up the partial sums of a product whose columns were split between blocks.
namespace nibble::cuda {
namespace {

constexpr int kThreads = 128;

__device__ __forceinline__ float4 widened(float4 sums) { return sums; }
__device__ __forceinline__ float4 widened(uint2 pairs) {
  return {low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)};
}

// Loading a batch before adding any of it overlaps the waits.
template <class Quad, int kBatch>
__device__ __forceinline__ float4 add_up(const Quad* first, int split_quads, int splits) {
  float4 total{};
#pragma unroll 1
  for (int done = 0; done < splits; done += kBatch) {
    Quad parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) parts[i] = __ldcg(first + min(done + i, splits - 1) * split_quads);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float4 part = widened(done + i < splits ? parts[i] : Quad{});
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }
  return total;
}

// False if the output cannot take the four at once.
__device__ __forceinline__ bool emit_quad(const ProductOutput& output, int row, int col, float4 sums) {
  std::byte* to = output.rows.at(row, col);
  if (reinterpret_cast<uintptr_t>(to) % (4 * output.rows.element_bytes()) != 0) return false;
  if (output.mode == OutputMode::accumulate) {
    add_pair_if(true, &as<float2>(to), {sums.x, sums.y});
    add_pair_if(true, &as<float2>(to) + 1, {sums.z, sums.w});
    return true;
  }
  if (output.mode != OutputMode::store || output.rows.float32) return false;
  as<uint2>(to) = {pack_bf16(sums.x, sums.y), pack_bf16(sums.z, sums.w)};
  return true;
}

template <class Quad, int kBatch>
__global__ void __launch_bounds__(kThreads) add_splits_kernel(const __grid_constant__ SplitSums args) {
  const int row = static_cast<int>(blockIdx.x);
  const int col = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  const Quad* first = &as<Quad>(args.sums.at(row, col));
  const int split_quads = args.rows * args.sums.stride / 4;
  begin_kernel();
  if (col >= args.cols) return;
  float4 sums = add_up<Quad, kBatch>(first, split_quads, args.splits);
  if (args.value_col != 0) {
    const Gating& gating = args.output.gating;
    const float4 values = add_up<Quad, kBatch>(first + args.value_col / 4, split_quads, args.splits);
    sums = {activate(gating, sums.x, values.x), activate(gating, sums.y, values.y), activate(gating, sums.z, values.z),
            activate(gating, sums.w, values.w)};
  }
  if (col + 4 <= args.cols && emit_quad(args.output, row, col, sums)) return;
  const float results[4] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (col + i < args.cols) emit(args.output, row, col + i, results[i]);
  }
}

}  // namespace

void add_splits(Launcher& launcher, const SplitSums& args) {
  const auto few = args.sums.float32 ? add_splits_kernel<float4, 4> : add_splits_kernel<uint2, 4>;
  const auto many = args.sums.float32 ? add_splits_kernel<float4, 8> : add_splits_kernel<uint2, 16>;
  launcher.launch(args.splits <= 4 ? few : many, {dim3(args.rows, divide_up(args.cols, 4 * kThreads)), kThreads}, args);
}

}  // namespace nibble::cuda
