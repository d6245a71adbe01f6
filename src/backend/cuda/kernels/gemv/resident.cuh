#pragma once

#include "backend/cuda/kernels/gemv/gemv_unit.cuh"
#include "backend/cuda/kernels/gemv/resident.h"

// The parts of a resident product, from which its kernels are put together.
namespace nibble::cuda {

__device__ __forceinline__ std::byte* resident_input(const ResidentPlan& plan, int index) {
  return dynamic_shared() + plan.inputs_at + index * plan.matrix.cols * 2;
}

// Stages a bf16 row. The threads that take part are numbered from 0.
template <class F>
__device__ __forceinline__ void stage_narrow(const ResidentPlan& plan, int index, const std::byte* source, int thread,
                                             int threads) {
  const auto read = [&](int col) { return col < plan.matrix.inputs ? __ldcg(&as<uint4>(source + 2 * col)) : uint4{}; };
#pragma unroll 1
  for (int col = 8 * thread; col < plan.matrix.cols; col += 16 * threads) {
    const int next = col + 8 * threads;
    const uint4 first = read(col);
    const uint4 second = read(next);
    as<uint4>(resident_input(plan, index) + 2 * col) = boosted(first, input_boost(F::kCodes));
    if (next < plan.matrix.cols) {
      as<uint4>(resident_input(plan, index) + 2 * next) = boosted(second, input_boost(F::kCodes));
    }
  }
}

// Likewise a float32 row, times any norm's weight. Gives the sum of the squares that the thread has read.
template <class F>
__device__ __forceinline__ float stage_wide(const ResidentPlan& plan, const std::byte* source, const float* weights,
                                            int thread, int threads) {
  float squares = 0;
#pragma unroll 1
  for (int col = 8 * thread; col < plan.matrix.cols; col += 8 * threads) {
    const bool present = col < plan.matrix.inputs;
    const float4 low = present ? __ldcg(&as<float4>(source + 4 * col)) : float4{};
    const float4 high = present ? __ldcg(&as<float4>(source + 4 * col) + 1) : float4{};
    Octet octet = present && weights != nullptr ? Octet::from_floats(weights + col) : Octet{{1, 1, 1, 1, 1, 1, 1, 1}};
    const float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      squares += values[i] * values[i];
      octet.values[i] *= values[i];
    }
    as<uint4>(resident_input(plan, 0) + 2 * col) = boosted(octet.packed(), input_boost(F::kCodes));
  }
  return squares;
}

// A warp's run of units. Warps are numbered by term, then tile, then run.
template <class F>
class ResidentRun {
 public:
  __device__ __forceinline__ explicit ResidentRun(const ResidentPlan& plan) : plan_(plan), decoding_(plan.matrix) {
    const int warp = uniform_warp_index();
    const int term_tile = small_quotient(warp, plan.tile_warps);
    const int place = warp - term_tile * plan.tile_warps;
    term_ = small_quotient(term_tile, plan.tiles);
    tile_ = term_tile - term_ * plan.tiles;
    first_unit_ = place * plan.warp_units;
    sums_at_ = (((tile_ * plan.terms + term_) * plan.tile_warps + place) * kTileRows + lane_index() / 4 * 2) * 4;
    barriers_ = shared_address(dynamic_shared()) + ResidentPlan::kBarriersAt + warp * plan.warp_units * 8;
    units_at_ = plan.units_at + warp * plan.warp_units * plan.matrix.layout.bytes;
#pragma unroll 1
    for (int unit = lane_index(); unit < plan.warp_units; unit += kWarpLanes) {
      init_barrier(barriers_ + 8 * unit, kHopperCode ? 1 : kWarpLanes);
    }
    if constexpr (kHopperCode) fence_shared_for_engines(true);
    __syncwarp();
  }

  __device__ __forceinline__ int term() const { return term_; }

  // Starts the units on their way. Tiles that the matrix lacks give zeros.
  __device__ __forceinline__ void fetch(const MatrixView matrix, int first_tile) {
    const int tile = first_tile + tile_;
    const int bytes = plan_.matrix.layout.bytes;
    const int tile_units = plan_.matrix.cols / unit_cols(F::kCodes);
    const std::byte* from = matrix.units + int64_t{tile * tile_units + first_unit_} * bytes;
    units_ = tile * kTileRows < matrix.rows ? min(plan_.warp_units, tile_units - first_unit_) : 0;
#pragma unroll 1
    for (int unit = 0; unit < units_; ++unit) {
      fetch_unit(shared_address(dynamic_shared()) + units_at_ + unit * bytes, from + unit * bytes, bytes,
                 barriers_ + 8 * unit);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = tile * kTileRows + lane_index() / 4 * 2 + i;
      scales_[i] = row < matrix.rows ? row_scale(matrix, row) : 0;
      biases_[i] = row < matrix.rows && first_unit_ == 0 ? bias_at(matrix, row) : 0;
    }
  }

  // Leaves its part of weight * (factor * product + bias) for the results, and waits for the block's other warps.
  __device__ __forceinline__ void multiply(int input, float factor, float weight) const {
    const float2 pair = sum_units(input);
    if (lane_index() % 4 == 0) {
      as<float2>(dynamic_shared() + sums_at_) = {(pair.x * factor * scales_[0] + biases_[0]) * weight,
                                                 (pair.y * factor * scales_[1] + biases_[1]) * weight};
    }
    __syncthreads();
  }

 private:
  __device__ __forceinline__ static void fetch_unit(uint32_t to, const std::byte* from, int bytes, uint32_t barrier) {
    if constexpr (kHopperCode) {
      if (!is_elected_lane()) return;
      arrive_expecting(barrier, bytes);
      copy_bulk(to, from, bytes, barrier, cache_policy(true));
    } else {
      for (int at = lane_index() * kChunkBytes; at < bytes; at += kWarpLanes * kChunkBytes) {
        copy_chunk(to + at, from + at);
      }
      arrive_after_copies(barrier);
    }
  }

  __device__ __forceinline__ float2 sum_units(int input) const {
    constexpr int kInputBytes = F::kSteps * kStepCols * 2;
    // All eight rows of the operand are the one input.
    const uint32_t columns =
        shared_address(resident_input(plan_, input)) + first_unit_ * kInputBytes + lane_index() / 8 * kChunkBytes;
    TileSums<F, true> sums;
#pragma unroll 1
    for (int unit = 0; unit < units_; ++unit) {
      await_phase(barriers_ + 8 * unit, 0);
      sums.add_unit({dynamic_shared() + units_at_ + unit * plan_.matrix.layout.bytes, decoding_},
                    columns + unit * kInputBytes);
    }
    return sums.pair(0);
  }

  const ResidentPlan& plan_;
  LaneDecoding decoding_;
  int term_;
  int tile_;
  int first_unit_;
  int units_ = 0;
  int units_at_;
  int sums_at_;
  uint32_t barriers_;
  float scales_[2];
  float biases_[2];
};

// A thread's row of the block's tiles, once they have been multiplied.
struct ResidentResult {
  const ResidentPlan& plan;
  int row;  // of the matrix
  bool exists;
  const float* parts;

  __device__ __forceinline__ ResidentResult(const ResidentPlan& resident, int first_tile, int rows)
      : plan(resident),
        row(first_tile * kTileRows + thread_index()),
        exists(thread_index() < plan.tiles * kTileRows && row < rows),
        parts(&as<float>(dynamic_shared()) + thread_index() / kTileRows * plan.terms * plan.tile_warps * kTileRows +
              thread_index() % kTileRows) {}

  __device__ __forceinline__ float sum() const { return add_parts<kMaxResidentWarps>(0, plan.terms * plan.tile_warps); }

  __device__ __forceinline__ float activated(const Gating& gating) const {
    return activate(gating, add_parts<kMaxResidentWarps / 2>(0, plan.tile_warps),
                    add_parts<kMaxResidentWarps / 2>(plan.tile_warps, plan.tile_warps));
  }

 private:
  template <int kMost>
  __device__ __forceinline__ float add_parts(int first, int count) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kMost; ++i) sums[i % 2] += i < count ? parts[(first + i) * kTileRows] : 0;
    return sums[0] + sums[1];
  }
};

// Calls body(Format) for a plan that fits.
template <class Body>
void with_resident_format(const ResidentPlan& plan, const Body& body) {
  with_format(plan.matrix.layout, [&]<class F>(F format) {
    if constexpr (F::kCommon) body(format);
  });
}

}  // namespace nibble::cuda
