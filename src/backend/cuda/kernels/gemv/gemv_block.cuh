#pragma once

#include "backend/cuda/kernels/gemv/gemv_input.cuh"

// What a block does for a streaming product, once its input is ready.
namespace nibble::cuda {

// All that a thread needs for one result, but the warps' sums and the norm.
struct PlannedResult {
  int warps = 0;  // that have a part of it, or 0 if there is no such result
  int row = 0;
  int parts[2] = {};  // the first of them, among the sums
  float scales[2] = {};
  float biases[2] = {};
  std::byte* place = nullptr;
};

class GemvBlock {
 public:
  __device__ __forceinline__ GemvBlock(const GemvLayout& layout, const BlockWork& work)
      : layout_(layout), work_(work) {}

  // Brings near what the norm and the results will need.
  __device__ __forceinline__ void prefetch_factors() const {
    constexpr int kLineFloats = kLineBytes / 4;
    const int thread = fresh_thread_index();
    const int at = (static_cast<int>(blockIdx.x) % 8 * 4 * kWarpLanes + thread) * kLineFloats;
    if (thread >= 4 * kWarpLanes) return;
    if (blockIdx.x % 64 < 8 && work_.input.norm.weight != nullptr && at < work_.matrix[0].inputs) {
      prefetch_line(work_.input.norm.weight + at);
    }
    const MatrixView& matrix = work_.matrix[warp_index() % 2];
    const float* factors = warp_index() < 2 ? matrix.row_scales : matrix.bias;
    if (factors != nullptr && lane_index() < work_.tiles) {
      prefetch_line(factors + (work_.first_tile + lane_index()) * kTileRows);
    }
  }

  template <class F, bool kOneRow, class Ring>
  __device__ __forceinline__ void multiply(const Run& run, const LaneDecoding& decoding, Ring& ring) const {
    constexpr int kInputBytes = F::kSteps * kStepCols * 2;
    const auto lane = static_cast<int>(static_cast<unsigned>(fresh_thread_index()) % kWarpLanes);
    const int rows = kOneRow ? 1 : work_.rows;
    // The operand has room for eight rows. The spare ones repeat the last.
    const uint32_t input =
        shared_address(staged_input(layout_.input_at, work_, min(lane % 8, rows - 1))) + lane / 8 * kChunkBytes;
    float* to = sums() + tile_sums(run.side, run.first_tile, run.warp) + lane % 4 * 2 * kTileRows + lane / 4 * 2;
    for (int unit = run.first_unit, left = run.units; left > 0; unit = 0, to += layout_.rows * kTileRows) {
      const int end = min(work_.tile_units, unit + left);
      left -= end - unit;
      TileSums<F, kOneRow> tile;
#pragma unroll 1
      for (; unit < end; unit += Ring::kUnitsAtOnce) {
        const std::byte* units = ring.await_units();
#pragma unroll
        for (int i = 0; i < Ring::kUnitsAtOnce; ++i) {
          tile.add_unit({units + i * ring.unit_bytes(), decoding}, input + (unit + i) * kInputBytes);
        }
        ring.template release_units<F::kCodeBytes>();
      }
#pragma unroll
      for (int which = 0; which < (kOneRow ? 1 : 2); ++which) {
        const float2 pair = tile.pair(which);
        if (lane % 4 * 2 + which < rows) *reinterpret_cast<float2*>(to + which * kTileRows) = pair;
      }
    }
  }

  // Results are numbered by tile, then row, then row of the tile.
  __device__ __forceinline__ int results() const { return work_.tiles * work_.rows * kTileRows; }

  __device__ __forceinline__ PlannedResult plan_result(unsigned number) const {
    const int tile = small_quotient(static_cast<int>(number / kTileRows), work_.rows);
    const int row = static_cast<int>(number / kTileRows) - tile * work_.rows;
    const auto tile_row = static_cast<int>(number % kTileRows);
    const int matrix_row = (work_.first_tile + tile) * kTileRows + tile_row;
    if (tile >= work_.tiles || matrix_row >= work_.matrix[0].rows) return {};
    const int first_warp = small_quotient(tile * work_.tile_units, work_.warp_units);
    const int last_warp = small_quotient((tile + 1) * work_.tile_units - 1, work_.warp_units);
    const int output_row = work_.output_rows[row];
    PlannedResult result{.warps = last_warp - first_warp + 1,
                         .row = row,
                         .place = work_.output.rows.at(output_row, work_.first_col + matrix_row)};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      result.parts[side] = tile_sums(side, tile, side * work_.side_warps + first_warp) + row * kTileRows + tile_row;
      result.scales[side] = row_scale(work_.matrix[side], matrix_row) * row_factor(work_.output, output_row);
      result.biases[side] = bias_at(work_.matrix[side], matrix_row);
    }
    return result;
  }

  __device__ __forceinline__ float norm(const PlannedResult& result, const RowSquares& squares) const {
    const NormView& view = work_.input.norm;
    return result.warps != 0 && view.enabled ? norm_factor(view, squares.total(result.row), work_.matrix[0].inputs) : 1;
  }

  // Once every warp has multiplied.
  __device__ __forceinline__ void write(const PlannedResult& result, float factor) const {
    constexpr int kBatch = 4;
    if (result.warps == 0) return;
    ProductOutput output = work_.output;
    output.rows.data = result.place;
    const bool paired = work_.paired;
    float totals[2] = {};
#pragma unroll 1
    for (int first = 0; first < result.warps; first += kBatch) {
#pragma unroll
      for (int warp = first; warp < first + kBatch; ++warp) {
        totals[0] += warp < result.warps ? sums()[result.parts[0] + warp * layout_.rows * kTileRows] : 0;
        totals[1] += warp < result.warps && paired ? sums()[result.parts[1] + warp * layout_.rows * kTileRows] : 0;
      }
    }
    const auto value = [&](int side) { return totals[side] * factor * result.scales[side] + result.biases[side]; };
    emit(output, 0, 0, paired ? activate(output.gating, value(0), value(1)) : value(0));
  }

 private:
  __device__ __forceinline__ float* sums() const { return &as<float>(dynamic_shared() + layout_.sums_at); }

  // Where a warp's sums of a tile lie: [row][tile row]. No other pair has the same tile + warp, as both only ascend.
  __device__ __forceinline__ int tile_sums(int side, int tile, int warp) const {
    return (side * work_.tiles + tile + warp) * layout_.rows * kTileRows;
  }

  const GemvLayout& layout_;
  const BlockWork& work_;
};

}  // namespace nibble::cuda
