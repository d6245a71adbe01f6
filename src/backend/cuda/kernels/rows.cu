#include <algorithm>

#include "backend/cuda/kernels/gemm/dequantize.cuh"
#include "backend/cuda/kernels/rows.h"

namespace nibble::cuda {
namespace {

constexpr int kThreads = 256;
constexpr float kSqrtHalf = 0.70710678F;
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
  int key = feed == kAbsent ? args.tokens[row] : static_cast<int>(args.sampled[feed]);
  if (args.op.key != EmbedKey::token) {
    const SequenceView view = args.step.sequences[args.step.sequence_of_row[row]];
    key = embed_key(args.op.key, view.first_position + row - view.first_row, view.second_segment);
  }
  const int entry = key - args.op.first_key;
  const bool present = entry >= 0 && entry < table.rows;
  const float value = present ? weight_at(table, entry, col) * row_scale(table, entry) * args.op.scale : 0;
  store(args.output, row, input, args.op.accumulate ? load(args.output, row, input) + value : value);
}

// A block takes one run of one row.
__global__ void __launch_bounds__(kMaxAddThreads, 2) add_kernel(const __grid_constant__ Addition args) {
  const int row = static_cast<int>(blockIdx.x);
  const int first = static_cast<int>(blockIdx.y) * args.run_width;
  const int width = min(args.run_width, args.width - first);
  const float* input = &as<float>(args.input.at(args.row_map == nullptr ? row : args.row_map[row], first));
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

// A warp takes a row.
__global__ void __launch_bounds__(kWarpLanes) layer_norm_kernel(const __grid_constant__ LayerNorm args) {
  begin_kernel();
  float* values = &as<float>(args.values.at(static_cast<int>(blockIdx.x), 0));
  float sum = 0;
  for (int col = lane_index(); col < args.width; col += kWarpLanes) sum += values[col];
  const float mean = warp_sum(sum) / static_cast<float>(args.width);
  float squares = 0;
  for (int col = lane_index(); col < args.width; col += kWarpLanes) {
    squares += (values[col] - mean) * (values[col] - mean);
  }
  const float factor = norm_factor(args.norm, warp_sum(squares), args.width);
  for (int col = lane_index(); col < args.width; col += kWarpLanes) {
    values[col] = (values[col] - mean) * factor * norm_weight(args.norm, col) + args.bias[col];
  }
}

__global__ void __launch_bounds__(kThreads) activate_kernel(const __grid_constant__ PlainActivation args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const int col = own_column();
  if (col >= args.width) return;
  const float value = load(args.values, row, col);
  store(args.values, row, col,
        args.kind == Activation::gelu   ? value * erfcf(value * -kSqrtHalf) / 2
        : args.kind == Activation::tanh ? tanhf(value)
                                        : activate(gating_of(Activation::gelu_tanh), value, 1));
}

__global__ void __launch_bounds__(kThreads) rescale_kernel(const __grid_constant__ Rescaling args) {
  begin_kernel();
  const int row = static_cast<int>(blockIdx.x);
  const int col = own_column();
  if (col >= args.width) return;
  store(args.output, row, col,
        rescaled(load(args.input, row, col), col, args.offsets, args.factors, args.low, args.high));
}

__global__ void __launch_bounds__(kThreads) pool_kernel(const __grid_constant__ PooledRows args) {
  begin_kernel();
  const int output = static_cast<int>(blockIdx.x);
  const int col = own_column();
  if (col >= args.op.width) return;
  const int last = args.output_rows == nullptr ? output : args.output_rows[output];
  const int first = args.step.sequences[args.step.sequence_of_row[last]].first_row;
  args.results[output * args.op.width + col] =
      pooled_value(args.op.kind, first, last, [&](int row) { return load(args.input, row, col); });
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

void layer_norm_rows(Launcher& launcher, const LayerNorm& norm, int rows) {
  launcher.launch(layer_norm_kernel, {dim3(rows), kWarpLanes}, norm);
}

void activate_rows(Launcher& launcher, const PlainActivation& activation, int rows) {
  launcher.launch(activate_kernel, {dim3(rows, divide_up(activation.width, kThreads)), kThreads}, activation);
}

void rescale_rows(Launcher& launcher, const Rescaling& rescaling, int rows) {
  launcher.launch(rescale_kernel, {dim3(rows, divide_up(rescaling.width, kThreads)), kThreads}, rescaling);
}

void pool_rows(Launcher& launcher, const PooledRows& pooled, int outputs) {
  launcher.launch(pool_kernel, {dim3(outputs, divide_up(pooled.op.width, kThreads)), kThreads}, pooled);
}

void modulate_rows(Launcher& launcher, const Modulation& modulation, int rows) {
  launcher.launch(modulate_kernel, {dim3(rows, divide_up(modulation.width, kThreads)), kThreads}, modulation);
}

void copy_planes(Launcher& launcher, const PlaneCopy& copy, int planes) {
  const auto blocks = static_cast<unsigned>(divide_up<int64_t>(copy.bytes, kThreads * kChunkBytes));
  launcher.launch(copy_planes_kernel, {dim3(blocks, planes), kThreads}, copy);
}

}  // namespace nibble::cuda
