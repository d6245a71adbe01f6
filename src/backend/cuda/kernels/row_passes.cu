#include <algorithm>
#include <utility>

#include "backend/cuda/kernels/gemm/split_k.cuh"
#include "backend/cuda/kernels/gemm/staging.cuh"
#include "backend/cuda/kernels/moe/expert_sum.cuh"
#include "backend/cuda/kernels/row_passes.h"

namespace nibble::cuda {
namespace {

constexpr int kNarrowThreads = 128;
constexpr int kRowThreads = 512;
constexpr int kMaxThreads = 1024;
constexpr int kMaxJoinedRows = 512;   // with more, bandwidth counts, and each pass does better alone
constexpr int kMaxJoinedCols = 8192;  // of sums that one block adds

// Of one run of the block's row. It waits for earlier kernels itself, once it has the norm's weights.
__device__ __forceinline__ void add_run(const Addition& args) {
  constexpr int kHeld = 12;  // values that a thread keeps, which covers most rows
  const int row = static_cast<int>(blockIdx.x);
  const int first = static_cast<int>(blockIdx.y) * args.run_width;
  const int width = min(args.run_width, args.width - first);
  const float* input = &as<float>(args.input.at(args.row_map == nullptr ? row : args.row_map[row], first));
  float* output = &as<float>(args.output.at(row, first));
  const auto column = [](int i) { return i * block_threads() + thread_index(); };
  float weighted[kHeld];
  float old[kHeld];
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

__device__ __forceinline__ void prefetch_norm(const Staging& staging) {
  if (blockIdx.x == 0 && staging.work.data == nullptr) {
    prefetch_array(staging.product.input.norm.weight, staging.product.matrices.views[0].inputs * 4);
  }
}

__global__ void __launch_bounds__(kNarrowThreads) add_splits_kernel(const __grid_constant__ SplitSums args) {
  begin_kernel();
  const int col = 4 * (static_cast<int>(blockIdx.y) * kNarrowThreads + thread_index());
  if (col < args.cols) add_splits_at(args, static_cast<int>(blockIdx.x), col);
}

__global__ void __launch_bounds__(kNarrowThreads) sum_experts_kernel(const __grid_constant__ ExpertSum sum) {
  begin_kernel();
  const int col = 8 * (static_cast<int>(blockIdx.y) * kNarrowThreads + thread_index());
  if (col < sum.width) sum_experts_at(sum, static_cast<int>(blockIdx.x), col);
}

__global__ void __launch_bounds__(kRowThreads, 2) add_kernel(const __grid_constant__ Addition args) {
  allow_next_kernel();
  add_run(args);
}

template <bool kQuantizes>
__global__ void __launch_bounds__(kQuantizes ? kMaxThreads : kRowThreads)
    stage_kernel(const __grid_constant__ Staging args) {
  prefetch_norm(args);
  begin_kernel();
  stage_row<kQuantizes>(args, static_cast<int>(blockIdx.x));
}

__global__ void __launch_bounds__(kMaxThreads) joined_kernel(const __grid_constant__ RowPasses::Joined args) {
  const int row = static_cast<int>(blockIdx.x);
  allow_next_kernel();
  warm_arguments(args);
  if (args.addition && row == 0) prefetch_array(args.addition->norm.weight, args.addition->width * 4);
  if (args.staging) prefetch_norm(*args.staging);
  await_earlier_kernels();
  if (args.splits) {
    for (int col = 4 * thread_index(); col < args.splits->cols; col += 4 * block_threads()) {
      add_splits_at(*args.splits, row, col);
    }
    __syncthreads();
  }
  if (args.experts) {
    for (int col = 8 * thread_index(); col < args.experts->width; col += 8 * block_threads()) {
      sum_experts_at(*args.experts, row, col);
    }
    __syncthreads();
  }
  if (args.addition) {
    add_run(*args.addition);
    __syncthreads();
  }
  if (args.staging) {
    args.staging->scales != nullptr ? stage_row<true>(*args.staging, row) : stage_row<false>(*args.staging, row);
  }
}

int threads_for(int items, int most) { return std::min(align_up(items, kWarpLanes), most); }

}  // namespace

void RowPasses::add_splits(const SplitSums& splits) {
  begin(Pass::splits, splits.rows, splits.cols <= kMaxJoinedCols);
  waiting_.splits = splits;
}

void RowPasses::sum_experts(const ExpertSum& sum, int rows) {
  begin(Pass::experts, rows, true);
  waiting_.experts = sum;
}

void RowPasses::add(const Addition& addition, int rows) {
  begin(Pass::addition, rows, addition.row_map == nullptr && addition.run_width == addition.width);
  waiting_.addition = addition;
}

void RowPasses::stage(const Staging& staging) {
  const Product& product = staging.product;
  begin(Pass::staging, product.rows,
        product.input.row_map == nullptr && product.input.repeats == 1 && staging.work.data == nullptr);
  waiting_.staging = staging;
  launcher_.catch_up();
}

void RowPasses::begin(Pass pass, int rows, bool keeps_to_its_row) {
  const bool joins = keeps_to_its_row && rows <= kMaxJoinedRows;
  if (!joins || !joinable_ || rows != rows_ || pass <= last_) launcher_.catch_up();
  last_ = pass;
  rows_ = rows;
  joinable_ = joins;
  ++count_;
  launcher_.postpone([this] { launch(); });
}

void RowPasses::launch() {
  const Joined passes = std::exchange(waiting_, {});
  const auto& [splits, experts, addition, staging] = passes;
  if (std::exchange(count_, 0) > 1) {
    const bool roomy = rows_ <= launcher_.limits().multiprocessors;
    launcher_.launch(joined_kernel, {dim3(rows_), roomy ? kMaxThreads : kRowThreads}, passes);
  } else if (splits) {
    launcher_.launch(add_splits_kernel, {dim3(rows_, divide_up(splits->cols, 4 * kNarrowThreads)), kNarrowThreads},
                     *splits);
  } else if (experts) {
    launcher_.launch(sum_experts_kernel, {dim3(rows_, divide_up(experts->width, 8 * kNarrowThreads)), kNarrowThreads},
                     *experts);
  } else if (addition) {
    launcher_.launch(add_kernel,
                     {dim3(rows_, divide_up(addition->width, addition->run_width)),
                      threads_for(divide_up(addition->run_width, 4), kRowThreads)},
                     *addition);
  } else if (staging && staging->scales != nullptr) {
    launcher_.launch(stage_kernel<true>,
                     {dim3(rows_), threads_for(staging->product.matrices.views[0].cols / kStepCols, kMaxThreads)},
                     *staging);
  } else if (staging) {
    launcher_.launch(stage_kernel<false>,
                     {dim3(rows_), threads_for(staging->product.matrices.views[0].cols / 8, kRowThreads)}, *staging);
  }
}

}  // namespace nibble::cuda
