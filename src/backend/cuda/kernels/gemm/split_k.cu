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

template <class Quad>
__device__ __forceinline__ float4 add_up(const SplitSums& args, int row, int col) {
  // Loading a batch before adding any of it overlaps the waits.
  constexpr int kBatch = 4;
  float4 total{};
  for (int first = 0; first < args.splits; first += kBatch) {
    Quad parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      parts[i] = first + i < args.splits ? __ldcg(&as<Quad>(args.sums.at(row + (first + i) * args.rows, col))) : Quad{};
    }
#pragma unroll
    for (const Quad& stored : parts) {
      const float4 part = widened(stored);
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

template <class Quad>
__global__ void __launch_bounds__(kThreads) add_splits_kernel(const __grid_constant__ SplitSums args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const int col = 4 * (static_cast<int>(blockIdx.y) * kThreads + thread_index());
  if (col >= args.cols) return;
  float4 sums = add_up<Quad>(args, row, col);
  if (args.value_col != 0) {
    const Gating& gating = args.output.gating;
    const float4 values = add_up<Quad>(args, row, args.value_col + col);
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
  launcher.launch(args.sums.float32 ? add_splits_kernel<float4> : add_splits_kernel<uint2>,
                  {dim3(args.rows, divide_up(args.cols, 4 * kThreads)), kThreads}, args);
}

}  // namespace nibble::cuda
