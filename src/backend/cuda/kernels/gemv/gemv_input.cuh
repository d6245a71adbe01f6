#pragma once

#include "backend/cuda/kernels/gemv/gemv_unit.cuh"
#include "backend/cuda/kernels/gemv/gemv_work.cuh"

// Brings a streaming product's input into shared memory, as boosted bf16. The norm's factor is left for the end, so
// that the input is read only once.
namespace nibble::cuda {

// Each warp's part of each row's sum of squares.
struct alignas(16) RowSquares {
  float parts[kMaxGemvRows][kMaxGemvWarps];

  __device__ __forceinline__ void clear() {
    if (thread_index() < kMaxGemvRows * kMaxGemvWarps) {
      parts[thread_index() / kMaxGemvWarps][thread_index() % kMaxGemvWarps] = 0;
    }
  }

  __device__ __forceinline__ float total(int row) const {
    float sums[4] = {};
#pragma unroll
    for (int warp = 0; warp < kMaxGemvWarps; ++warp) sums[warp % 4] += parts[row][warp];
    return sums[0] + sums[1] + (sums[2] + sums[3]);
  }

  __device__ __forceinline__ void publish(int row, float squares) {
    squares = warp_sum(squares);
    if (lane_index() == 0) parts[row][warp_index()] = squares;
  }
};

__device__ __forceinline__ std::byte* staged_input(int input_at, const BlockWork& work, int row) {
  return dynamic_shared() + input_at + row * (work.matrix[0].cols + kGemvRowPadding) * 2;
}

// The block's first kWarps warps take part, or all if that is 0.
template <int kWarps>
class InputStager {
 public:
  __device__ __forceinline__ InputStager(const BlockWork& work, RowSquares& squares, int input_at)
      : work_(work), squares_(squares), input_at_(input_at) {}

  __device__ __forceinline__ void stage() const {
    if (work_.rows != 1 || !work_.plain_input) {
      return stage_rows(shared_offset(work_), shared_offset(squares_), input_at_);
    }
    work_.input.rows.float32 ? stage_wide<1, kWarps == 0 ? 3 : 4>() : stage_narrow<1, kWarps == 0 ? 4 : 8>();
  }

 private:
  // Inlined, this would take registers from the rest of the kernel.
  __device__ __noinline__ static void stage_rows(int work_at, int squares_at, int input_at) {
    const BlockWork& work = as<BlockWork>(dynamic_shared() + work_at);
    const InputStager stager(work, as<RowSquares>(dynamic_shared() + squares_at), input_at);
    if (!work.plain_input) {
#pragma unroll 1
      for (int row = 0; row < work.rows; ++row) stager.stage_any_row(row);
    } else if (work.input.rows.float32) {
      stager.stage_wide<kMaxGemvRows, 1>();
    } else {
      stager.stage_narrow<kMaxGemvRows, 1>();
    }
  }

  __device__ __forceinline__ static int shared_offset(const auto& object) {
    return static_cast<int>(reinterpret_cast<const std::byte*>(&object) - dynamic_shared());
  }

  __device__ __forceinline__ static int threads() { return kWarps == 0 ? block_threads() : kWarps * kWarpLanes; }
  __device__ __forceinline__ std::byte* staged(int row) const { return staged_input(input_at_, work_, row); }
  __device__ __forceinline__ uint32_t boost() const { return input_boost(work_.matrix[0].layout.codes); }

  __device__ __forceinline__ void stage_any_row(int row) const {
    const ProductInput& input = work_.input;
    const MatrixView& matrix = work_.matrix[0];
    const int32_t* order = input.staged ? nullptr : matrix.column_order;
    const int width = input_width(input, matrix);
    float squares = 0;
#pragma unroll 1
    for (int col = 8 * fresh_thread_index(); col < matrix.cols; col += 8 * threads()) {
      as<uint4>(staged(row) + 2 * col) =
          boosted(read_columns(input, order, width, work_.source_rows[row], col, squares).packed(), boost());
    }
    squares_.publish(row, squares);
  }

  // A thread has the same kChunks chunks of each of up to kRows rows on their way at once.
  template <int kRows, int kChunks>
  __device__ __forceinline__ void stage_narrow() const {
    const int cols = work_.matrix[0].cols;
    const int rows = kRows == 1 ? 1 : work_.rows;
    const uint32_t factor = boost();
#pragma unroll 1
    for (int first = 8 * fresh_thread_index(); first < cols; first += 8 * kChunks * threads()) {
      const auto col = [&](int i) { return first + i / kRows * 8 * threads(); };
      const auto exists = [&](int i) { return i % kRows < rows && col(i) < cols; };
      uint4 chunks[kRows * kChunks];
#pragma unroll
      for (int i = 0; i < kRows * kChunks; ++i) {
        chunks[i] = exists(i) ? __ldcg(&as<uint4>(work_.sources[i % kRows] + 2 * col(i))) : uint4{};
      }
      std::byte* to = staged(0);
#pragma unroll
      for (int i = 0; i < kRows * kChunks; ++i) {
        if (exists(i)) as<uint4>(to + 2 * (i % kRows * (cols + kGemvRowPadding) + col(i))) = boosted(chunks[i], factor);
      }
    }
  }

  template <int kRows, int kChunks>
  __device__ __forceinline__ void stage_wide() const {
    const int cols = work_.matrix[0].cols;
    const int rows = kRows == 1 ? 1 : work_.rows;
    const uint32_t factor = boost();
    const auto* norm_weights = reinterpret_cast<const float4*>(work_.input.norm.weight);
    float squares[kRows] = {};
#pragma unroll 1
    for (int first = 4 * fresh_thread_index(); first < cols; first += 4 * kChunks * threads()) {
      const auto col = [&](int i) { return first + i / kRows * 4 * threads(); };
      const auto exists = [&](int i) { return i % kRows < rows && col(i) < cols; };
      float4 chunks[kRows * kChunks];
      float4 weights[kChunks];
#pragma unroll
      for (int i = 0; i < kRows * kChunks; ++i) {
        chunks[i] = exists(i) ? __ldcg(&as<float4>(work_.sources[i % kRows] + 4 * col(i))) : float4{};
        if (i % kRows != 0) continue;
        weights[i / kRows] =
            exists(i) && norm_weights != nullptr ? __ldg(norm_weights + col(i) / 4) : float4{1, 1, 1, 1};
      }
      std::byte* to = staged(0);
#pragma unroll
      for (int i = 0; i < kRows * kChunks; ++i) {
        if (!exists(i)) continue;
        const auto [x, y, z, w] = chunks[i];
        const float4 weight = weights[i / kRows];
        squares[i % kRows] += x * x + y * y + z * z + w * w;
        as<uint2>(to + 2 * (i % kRows * (cols + kGemvRowPadding) + col(i))) = {
            multiply_bf16(pack_bf16(x * weight.x, y * weight.y), factor),
            multiply_bf16(pack_bf16(z * weight.z, w * weight.w), factor)};
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row < rows) squares_.publish(row, squares[row]);
    }
  }

  const BlockWork& work_;
  RowSquares& squares_;
  int input_at_;
};

}  // namespace nibble::cuda
