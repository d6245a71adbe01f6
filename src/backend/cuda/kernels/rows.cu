#include <algorithm>

#include "backend/cuda/kernels/gemm/dequantize.cuh"
#include "backend/cuda/kernels/rows.h"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxAddThreads = 512;
constexpr int kHeld = 12;  // values that a thread of add_kernel keeps, which covers most rows

__device__ __forceinline__ int own_column() { return static_cast<int>(blockIdx.y) * kThreads + thread_index(); }

__global__ void __launch_bounds__(kThreads) embed_kernel(const __grid_constant__ Embedding args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const int col = own_column();
  const MatrixView& table = args.table;
  if (col >= table.cols) return;
  const int input = table.column_order == nullptr ? col : table.column_order[col];
  if (input < 0 || input >= table.inputs) return;
  const int feed = args.feeds[row];
  const int entry = (feed == kAbsent ? args.tokens[row] : static_cast<int>(args.sampled[feed])) - args.first_token;
  const bool present = entry >= 0 && entry < table.rows;
  store(args.output, row, input, present ? weight_at(table, entry, col) * row_scale(table, entry) * args.scale : 0);
}

// A block takes one run of one row.
__global__ void __launch_bounds__(kMaxAddThreads, 2) add_kernel(const __grid_constant__ Addition args) {
  const int row = static_cast<int>(blockIdx.x);
  const int first = static_cast<int>(blockIdx.y) * args.run_width;
  const int width = min(args.run_width, args.width - first);
  const float* input = &as<float>(args.input.at(row, first));
  float* output = &as<float>(args.output.at(row, first));
  const auto column = [](int i) { return i * block_threads() + thread_index(); };
  float weighted[kHeld];
  float old[kHeld];
  allow_next_kernel();
#pragma unroll
  for (int i = 0; i < kHeld; ++i) weighted[i] = column(i) < width ? norm_weight(args.norm, column(i)) : 0;
  const float scale = args.scale == nullptr ? 1 : *args.scale;
  await_earlier_kernels();

  float squares = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const float value = column(i) < width ? input[column(i)] : 0;
    old[i] = column(i) < width && args.accumulate ? output[column(i)] : 0;
    squares += value * value;
    weighted[i] *= value;
  }
  for (int col = column(kHeld); col < width; col += block_threads()) squares += input[col] * input[col];
  const float factor = (args.norm.enabled ? norm_factor(args.norm, block_sum(squares), width) : 1) * args.factor;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (column(i) < width) output[column(i)] = (old[i] + weighted[i] * factor) * scale;
  }
  for (int col = column(kHeld); col < width; col += block_threads()) {
    output[col] = ((args.accumulate ? output[col] : 0) + input[col] * norm_weight(args.norm, col) * factor) * scale;
  }
}

// The block's run of the block's row.
__device__ __forceinline__ float run_squares(const SpanNorm& span) {
  float squares = 0;
#pragma unroll 4
  for (int col = thread_index(); col < span.run; col += kThreads) {
    const float value = load(span.values, static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y) * span.run + col);
    squares += value * value;
  }
  return block_sum(squares);
}

__global__ void __launch_bounds__(kThreads) sum_squares_kernel(const __grid_constant__ SpanNorm span) {
  begin_kernel();
  const float squares = run_squares(span);
  if (thread_index() == 0) store(span.means, static_cast<int>(blockIdx.x), 0, squares * span.share);
}

__global__ void __launch_bounds__(kThreads) normalize_kernel(const __grid_constant__ SpanNorm span) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const int first = static_cast<int>(blockIdx.y) * span.run;
  const float factor = span.means.data == nullptr ? norm_factor(span.norm, run_squares(span), span.run)
                                                  : norm_factor(span.norm, load(span.means, row, 0), 1);
  for (int col = first + thread_index(); col < first + span.run; col += kThreads) {
    store(span.values, row, col, load(span.values, row, col) * factor * norm_weight(span.norm, col));
  }
}

__global__ void __launch_bounds__(kThreads) modulate_kernel(const __grid_constant__ Modulation args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const int col = own_column();
  if (col >= args.width) return;
  store(args.values, row, col, activate(args.gating, load(args.values, row, col), load(args.factors, row, col)));
}

// cudaMemcpy2D would do, but for planes of more than 2 GiB.
__global__ void __launch_bounds__(kThreads) copy_planes_kernel(const __grid_constant__ PlaneCopy args) {
  begin_kernel();
  const int64_t at = (int64_t{blockIdx.x} * kThreads + thread_index()) * kChunkBytes;
  const int64_t plane = blockIdx.y * args.plane_bytes;
  if (at < args.bytes) as<uint4>(args.to + plane + at) = as<uint4>(args.from + plane + at);
}

}  // namespace

void embed_rows(Launcher& launcher, const Embedding& embedding, int rows) {
  launcher.launch(embed_kernel, {dim3(rows, divide_up(embedding.table.cols, kThreads)), kThreads}, embedding);
}

void add_rows(Launcher& launcher, const Addition& addition, int rows) {
  const int threads = std::min(align_up(divide_up(addition.run_width, 4), kWarpLanes), int{kMaxAddThreads});
  launcher.launch(add_kernel, {dim3(rows, divide_up(addition.width, addition.run_width)), threads}, addition);
}

void sum_squares(Launcher& launcher, const SpanNorm& span, int rows) {
  launcher.launch(sum_squares_kernel, {dim3(rows), kThreads}, span);
}

void normalize_rows(Launcher& launcher, const SpanNorm& span, int rows) {
  launcher.launch(normalize_kernel, {dim3(rows, span.runs), kThreads}, span);
}

void modulate_rows(Launcher& launcher, const Modulation& modulation, int rows) {
  launcher.launch(modulate_kernel, {dim3(rows, divide_up(modulation.width, kThreads)), kThreads}, modulation);
}

void copy_planes(Launcher& launcher, const PlaneCopy& copy, int planes) {
  const auto blocks = static_cast<unsigned>(divide_up<int64_t>(copy.bytes, kThreads * kChunkBytes));
  launcher.launch(copy_planes_kernel, {dim3(blocks, planes), kThreads}, copy);
}

}  // namespace nibble::cuda
