#include <algorithm>

#include "backend/cuda/kernels/attention/heads.cuh"
#include "backend/cuda/kernels/attention/latent.h"
#include "backend/cuda/kernels/gemm/dequantize.cuh"
#include "backend/cuda/kernels/swizzle.cuh"

// The products before and after latent attention, where each head has a small dense matrix of its own. A warp takes
// one tile of one of them, and some of the step's rows. The first product's launch also writes the cache.
namespace nibble::cuda {
namespace {

constexpr int kMaxWarps = 8;
constexpr int kStageRows = 16;
constexpr int kStages = 3;
constexpr int kRotatedHeads = kMaxWarps * kWarpLanes / kMaxLatentRopeDim;  // by a block at once

struct HeadRows {
  Rows rows;
  int head_stride = 0;
  int width = 0;
};

struct HeadArgs {
  LatentAttention latent;
  const MatrixView* matrices = nullptr;
  HeadRows input;
  HeadRows output;
  int row_blocks = 0;        // that prepare a row
  int preparing_blocks = 0;  // these come first
  int head_blocks = 0;       // that share a matrix
  int slices = 0;            // that share the rows
};

__device__ __forceinline__ void write_cache(const CacheView& cache, int64_t index, float value) {
  if (cache.type == CacheType::fp8) as<uint8_t>(cache.data + index) = to_e4m3(value / cache.key_scale);
  if (cache.type == CacheType::bf16) as<uint16_t>(cache.data + 2 * index) = to_bf16(value);
  if (cache.type == CacheType::float32) as<float>(cache.data + 4 * index) = value;
}

// A thread's dimension of the rotated part of a key or query. Past its end comes padding, which is zero.
struct RotatedDim {
  int at = thread_index() % kMaxLatentRopeDim;
  int own;
  int partner;
  float2 turn;
  bool exists;
  bool pads;  // the dimension rope_dim further on

  __device__ __forceinline__ RotatedDim(const LatentAttention& latent, int position)
      : own(min(at, latent.math.rope_dim - 1)),
        partner(min(rope_partner(latent.math.rotary, own), latent.math.rope_dim - 1)),
        turn(rope_turn(latent.math.rotary, latent.core.frequencies, own, position)),
        exists(at < latent.math.rope_dim),
        pads(latent.math.cached_dim() + at < latent.core.math.head_dim) {}

  __device__ __forceinline__ float rotated(const Rows& rows, int row, int first) const {
    return load(rows, row, first + own) * turn.x + load(rows, row, first + partner) * turn.y;
  }
};

__device__ __forceinline__ void cache_row(const LatentAttention& latent, int row, int sequence, int position) {
  constexpr int kThreads = kMaxWarps * kWarpLanes;
  constexpr int kThreadDims = kMaxLatentRank / kThreads;
  const Attention& core = latent.core;
  const LatentMath& math = latent.math;
  const HeadPages pages(core, sequence, 0);
  const int64_t slot =
      pages.slot_index(core, pages.table[position / kPageTokens], HeadKind::key, position % kPageTokens);
  const RotatedDim dim(latent, position);
  float values[kThreadDims];
#pragma unroll
  for (int i = 0; i < kThreadDims; ++i) {
    values[i] = core.k_norm.weight[min(i * kThreads + thread_index(), math.rank - 1)];
  }
  await_earlier_kernels();
  const Rows latents{latent.latents.data, latent.latents.stride, true};
  const float key = dim.rotated(latents, row, math.rank);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kThreadDims; ++i) {
    const int at = i * kThreads + thread_index();
    const float value = at < math.rank ? load(latents, row, at) : 0;
    squares += value * value;
    values[i] *= value;
  }
  const float factor = norm_factor(core.k_norm, block_sum(squares), math.rank);
#pragma unroll
  for (int i = 0; i < kThreadDims; ++i) {
    const int at = i * kThreads + thread_index();
    if (at < math.rank) write_cache(core.cache, slot + at, values[i] * factor);
  }
  if (thread_index() != dim.at) return;
  if (dim.exists) write_cache(core.cache, slot + math.rank + dim.at, key);
  if (dim.pads) write_cache(core.cache, slot + math.cached_dim() + dim.at, 0);
}

// So many blocks share the row's heads.
__device__ __forceinline__ void rotate_queries(const LatentAttention& latent, int row, int position, int block,
                                               int blocks) {
  const Attention& core = latent.core;
  const LatentMath& math = latent.math;
  const RotatedDim dim(latent, position);
  await_earlier_kernels();
  for (int index = thread_index(); index < 8 * math.heads && blocks == 1; index += block_threads()) {
    warm_line(
        latent.queries.at(row, index / 8 * math.query_dim() + math.free_dim + min(index % 8 * 8, math.rope_dim - 1)));
  }
#pragma unroll 1
  for (int head = block * kRotatedHeads + thread_index() / kMaxLatentRopeDim; head < math.heads;
       head += blocks * kRotatedHeads) {
    const float query = dim.rotated(latent.queries, row, head * math.query_dim() + math.free_dim);
    const int first = head * core.math.head_dim + dim.at;
    if (dim.exists) store(core.queries, row, first + math.rank, query);
    if (dim.pads) store(core.queries, row, first + math.cached_dim(), 0);
  }
}

// A row's first block caches its latent and key, and the others rotate the ends of its queries.
__device__ __forceinline__ void prepare_row(const HeadArgs& args) {
  const StepView& step = args.latent.core.step;
  const int row = static_cast<int>(blockIdx.x) / args.row_blocks;
  const int block = static_cast<int>(blockIdx.x) % args.row_blocks;
  const int sequence = step.sequence_of_row[row];
  const SequenceView view = step.sequences[sequence];
  if (view.rows == 0) return await_earlier_kernels();
  const int position = view.first_position + row - view.first_row;
  if (block == 0) return cache_row(args.latent, row, sequence, position);
  rotate_queries(args.latent, row, position, block - 1, args.row_blocks - 1);
}

struct HeadTask {
  int head;
  int tile;
  int slice;

  __device__ __forceinline__ explicit HeadTask(const HeadArgs& args) {
    const int block = static_cast<int>(blockIdx.x) - args.preparing_blocks;
    tile = block % args.head_blocks * block_warps() + warp_index();
    head = block / args.head_blocks / args.slices;
    slice = block / args.head_blocks % args.slices;
  }
};

__global__ void __launch_bounds__(kMaxWarps* kWarpLanes) plain_heads_kernel(const __grid_constant__ HeadArgs args) {
  allow_next_kernel();
  if (static_cast<int>(blockIdx.x) < args.preparing_blocks) {
    return prepare_row(args);
  }
  await_earlier_kernels();
  const HeadTask task(args);
  const MatrixView matrix = args.matrices[task.head];
  for (int row = task.slice; row < args.latent.core.step.rows; row += args.slices) {
    for (int out = task.tile * kTileRows; out < min((task.tile + 1) * kTileRows, matrix.rows); ++out) {
      float sum = 0;
      for (int col = lane_index(); col < matrix.inputs; col += kWarpLanes) {
        sum += weight_at(matrix, out, col) * load(args.input.rows, row, task.head * args.input.head_stride + col);
      }
      sum = warp_sum(sum);
      if (lane_index() == 0) store(args.output.rows, row, task.head * args.output.head_stride + out, sum);
    }
  }
}

// The weights stay in registers, where they arrive while the kernel before still runs.
template <int kDims>
__global__ void __launch_bounds__(kMaxWarps* kWarpLanes, kDims < kMaxHeadDim ? 2 : 1)
    heads_kernel(const __grid_constant__ HeadArgs args) {
  constexpr int kSteps = kDims / kStepCols;
  constexpr int kUnitSteps = unit_cols(CodeKind::bf16) / kStepCols;
  constexpr int kStageBytes = kStageRows * kDims * 2;
  allow_next_kernel();
  warm_arguments(args);
  if (static_cast<int>(blockIdx.x) < args.preparing_blocks) {
    return prepare_row(args);
  }
  const HeadTask task(args);
  const MatrixView matrix = args.matrices[task.head];
  const std::byte* units = matrix.unit(min(task.tile, matrix.tiles() - 1), 0) + word_offset(lane_index(), 0);
  const int steps = align_up(divide_up(args.input.width, kStepCols), kUnitSteps);
  uint32_t weights[kSteps][4];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4 words = step < steps ? as<uint4>(units + word_offset(0, 4 * step)) : uint4{};
    weights[step][0] = words.x;
    weights[step][1] = words.y;
    weights[step][2] = words.z;
    weights[step][3] = words.w;
  }

  const int rows = args.latent.core.step.rows;
  const int leap = args.slices * kStageRows;
  const auto fetch = [&](int stage, int first) {
#pragma unroll 1
    for (int index = thread_index(); index < kStageRows * kDims / 8 && first < rows; index += block_threads()) {
      const int row = index / (kDims / 8);
      const int chunk = index % (kDims / 8);
      const bool present = 8 * chunk < args.input.width;
      if (first + row >= rows) break;  // what it leaves there reaches only results that are not stored
      copy_chunk(shared_address(dynamic_shared()) + stage * kStageBytes + chunk_offset<kDims>(row, chunk),
                 args.input.rows.at(first + row, task.head * args.input.head_stride + (present ? 8 * chunk : 0)),
                 present ? kChunkBytes : 0);
    }
    commit_copies();
  };
  await_earlier_kernels();
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage, task.slice * kStageRows + stage * leap);
  for (int first = task.slice * kStageRows, stage = 0; first < rows; first += leap, stage = (stage + 1) % kStages) {
    await_copies<kStages - 2>();
    __syncthreads();
    fetch((stage + kStages - 1) % kStages, first + (kStages - 1) * leap);
    float sums[2][2][4] = {};  // even and odd steps do not wait for each other
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step % kUnitSteps == 0 && step >= steps) break;
      uint32_t b[4];
      load_right<kDims>(b, shared_address(dynamic_shared()) + stage * kStageBytes, step);
      mma_square(sums[step % 2][0], sums[step % 2][1], weights[step], b);
    }
    const int col = task.tile * kTileRows + lane_index() / 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      const auto sum = [&](int at) { return sums[0][i / 2][at + i % 2] + sums[1][i / 2][at + i % 2]; };
      if (row >= rows || col >= args.output.width) continue;
      as<uint32_t>(args.output.rows.at(row, task.head * args.output.head_stride + col)) = pack_bf16(sum(0), sum(2));
    }
  }
}

void multiply_heads(Launcher& launcher, HeadArgs args) {
  const int rows = args.latent.core.step.rows;
  const int warps = rows <= 4 * kStageRows && args.preparing_blocks == 0 ? kMaxWarps / 2 : kMaxWarps;
  args.head_blocks = divide_up(args.output.width, warps * kTileRows);
  const int blocks = args.head_blocks * args.latent.math.heads;
  args.slices = std::clamp(2 * launcher.limits().multiprocessors / blocks, 1, divide_up(rows, int{kStageRows}));
  const LaunchShape shape{dim3(args.preparing_blocks + blocks * args.slices), warps * kWarpLanes};
  if (args.input.rows.float32) return launcher.launch(plain_heads_kernel, shape, args);
  const int dims = args.input.width <= kMaxHeadDim / 2 ? kMaxHeadDim / 2 : kMaxHeadDim;
  launcher.launch(dims == kMaxHeadDim ? heads_kernel<kMaxHeadDim> : heads_kernel<kMaxHeadDim / 2>,
                  {shape.blocks, shape.threads, kStages * kStageRows * dims * 2}, args);
}

HeadRows absorbed(const LatentAttention& latent) {
  return {latent.core.queries, latent.core.math.head_dim, latent.math.rank};
}

}  // namespace

void absorb_queries(Launcher& launcher, const LatentAttention& latent) {
  const HeadRows queries{latent.queries, latent.math.query_dim(), latent.math.free_dim};
  const int rows = latent.core.step.rows;
  // With a few rows nothing matters but ending soon, so no thread has more than one head.
  const int row_blocks = 1 + (rows <= 4 ? divide_up(latent.math.heads, int{kRotatedHeads}) : 1);
  multiply_heads(launcher, {latent, latent.key_ups, queries, absorbed(latent), row_blocks, rows * row_blocks});
}

void expand_outputs(Launcher& launcher, const LatentAttention& latent) {
  const HeadRows output{latent.output, latent.math.value_dim, latent.math.value_dim};
  multiply_heads(launcher, {latent, latent.value_ups, absorbed(latent), output});
}

}  // namespace nibble::cuda
