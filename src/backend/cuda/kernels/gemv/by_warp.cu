#include "backend/cuda/kernels/gemv/by_warp.h"
#include "backend/cuda/kernels/gemv/gemv_unit.cuh"
#include "backend/cuda/kernels/read_once.cuh"

// With 4-bit weights, issuing instructions takes nearly as long as memory does. So the loop works out no address.
namespace nibble::cuda {
namespace {

struct Side {
  const MatrixView* matrix;
  int first_tile;
};

// A warp's units and input on their way into a slot, which is given by its shared address.
template <class F>
class Streams {
 public:
  __device__ __forceinline__ Streams(const Side (&sides)[2], int first_unit, int units, int tiles)
      : unit_bytes_(sides[0].matrix->layout.bytes), units_(units), left_(tiles * units), first_unit_(first_unit) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      weights_[side] = sides[side].matrix->unit(sides[side].first_tile, first_unit) + lane_index() * kChunkBytes;
    }
  }

  // Four lanes take each row of the input. Theirs is null if there is none.
  __device__ __forceinline__ void set_input(const std::byte* row, int width) {
    const int lane_at = first_unit_ * kInputBytes + lane_index() % 4 * kChunkBytes;
    has_input_ = row != nullptr;
    input_ = row + lane_at;
    input_bytes_ = 2 * width - lane_at;
    whole_units_ = 2 * width / kInputBytes - first_unit_;
    input_to_ = 2 * unit_bytes_ + lane_index() / 4 * slot_row_bytes(F::kCodes) + lane_index() % 4 * kChunkBytes;
  }

  __device__ __forceinline__ int unit_bytes() const { return unit_bytes_; }
  __device__ __forceinline__ int left() const { return left_; }

  __device__ __forceinline__ void fetch_weights(uint32_t slot) {
    constexpr int kWarpBytes = kWarpLanes * kChunkBytes;
    const int lane_at = lane_index() * kChunkBytes;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const OpaqueAddress to(slot + lane_at + side * unit_bytes_);
#pragma unroll
      for (int at = 0; at < F::kCodeBytes; at += kWarpBytes) copy_chunk_once(to, at, weights_[side]);
      // In the common formats, a unit's scales and zeros take no more than this.
      if (F::kCodeBytes + lane_at < unit_bytes_) copy_chunk_once(to, F::kCodeBytes, weights_[side]);
      weights_[side] += unit_bytes_;
    }
  }

  __device__ __forceinline__ void fetch_input(uint32_t slot) {
    constexpr int kQuadBytes = 4 * kChunkBytes;
    const std::byte* from = input_ + unit_ * kInputBytes;
    if (unit_ < whole_units_) {
#pragma unroll
      for (int at = 0; at < kInputBytes; at += kQuadBytes) {
        if (has_input_) copy_chunk(slot + input_to_ + at, from + at);
      }
    } else {
#pragma unroll 1
      for (int at = 0; at < kInputBytes && has_input_; at += kQuadBytes) {
        const int bytes = max(min(input_bytes_ - unit_ * kInputBytes - at, kChunkBytes), 0);
        copy_chunk(slot + input_to_ + at, bytes == 0 ? weights_[0] - unit_bytes_ : from + at, bytes);
      }
    }
    unit_ = unit_ + 1 == units_ ? 0 : unit_ + 1;
    --left_;
  }

 private:
  static constexpr int kInputBytes = F::kSteps * kStepCols * 2;

  int unit_bytes_;
  int units_;  // of a tile
  int left_;
  int first_unit_;
  int unit_ = 0;
  const std::byte* weights_[2];
  const std::byte* input_;
  bool has_input_;
  int input_bytes_;  // that hold values
  int whole_units_;
  int input_to_;
};

// TileSums for a tile of each side. They share the input, and its sums for the zero points.
template <class F>
class PairSums {
 public:
  __device__ __forceinline__ void add_units(UnitReader<F> (&readers)[2], uint32_t input) {
    constexpr uint32_t kOnes = bf16_pair_power_of_two(0);
    constexpr uint32_t kBoost = input_boost(F::kCodes);
    uint32_t b[4];
#pragma unroll
    for (int group = 0; group < F::kGroups; ++group) {
      float group_sums[2][4] = {};
      float totals[4] = {};
      // The second rows' totals come out larger, as their codes do.
      constexpr uint32_t kSecondOnes = bf16_pair_power_of_two(F::kSecondRowShift);
#pragma unroll
      for (int step = group * F::kGroupSteps; step < (group + 1) * F::kGroupSteps; ++step) {
        if (step % 2 == 0) load_matrices(b, input + step * kStepCols * 2);
        const auto boost = [&](int i) { return kBoost == kOnes ? b[i] : multiply_bf16(b[i], kBoost); };
        const uint32_t low = boost(step % 2 * 2);
        const uint32_t high = boost(step % 2 * 2 + 1);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          uint32_t a[4];
          readers[side].read_step(step, a);
          mma(group_sums[side], a, low, high);
        }
        if constexpr (F::kInteger) mma(totals, {kOnes, kSecondOnes, kOnes, kSecondOnes}, low, high);
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float2 scales = readers[side].scales(group);
        const float2 zeros = F::kInteger ? readers[side].negated_zeros(group) : float2{};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float sum = group_sums[side][i];
          if constexpr (F::kInteger) sum += (i < 2 ? zeros.x : zeros.y) * totals[i];
          sums_[side][i] += sum * (i < 2 ? scales.x : scales.y);
        }
      }
    }
  }

  // For input row 2t + which: two matrix rows of each side.
  __device__ __forceinline__ float4 of_row(int which) const {
    const float2 first = at_true_size<F>(sums_[0][which], sums_[0][2 + which]);
    const float2 second = at_true_size<F>(sums_[1][which], sums_[1][2 + which]);
    return {first.x, first.y, second.x, second.y};
  }

 private:
  float sums_[2][4] = {};
};

// Every warp gives its sums, and the first gets their totals. A warp's slots are free by then.
__device__ __forceinline__ void add_warps(float4 (&sums)[2], int warp_bytes) {
  const auto part = [&](int warp, int which) -> float4& {
    return (&as<float4>(dynamic_shared() + warp * warp_bytes))[which * kWarpLanes + lane_index()];
  };
  part(warp_index(), 0) = sums[0];
  part(warp_index(), 1) = sums[1];
  __syncthreads();
#pragma unroll 4
  for (int warp = 1; warp < block_warps() && warp_index() == 0; ++warp) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const float4 other = part(warp, which);
      float4& own = sums[which];
      own = {own.x + other.x, own.y + other.y, own.z + other.z, own.w + other.w};
    }
  }
}

// Of the lane's two rows of a tile.
struct RowPair {
  int first;
  int count;  // that are in the matrix
  float2 scales;
  float2 biases;

  __device__ __forceinline__ RowPair(const MatrixView& matrix, int tile)
      : first(tile * kTileRows + lane_index() / 4 * 2), count(min(matrix.rows - first, 2)) {
    const int low = min(first, matrix.rows - 1);
    const int high = min(first + 1, matrix.rows - 1);
    scales = {row_scale(matrix, low), row_scale(matrix, high)};
    biases = {bias_at(matrix, low), bias_at(matrix, high)};
  }

  __device__ __forceinline__ float2 finish(float low, float high, float factor) const {
    return {low * factor * scales.x + biases.x, high * factor * scales.y + biases.y};
  }
};

__device__ __forceinline__ void emit_pair(const ProductOutput& output, int row, int col, int count, float2 pair) {
  if (count == 2 && col % 2 == 0 && output.mode == OutputMode::store && !output.rows.float32) {
    as<uint32_t>(output.rows.at(row, col)) = pack_bf16(pair.x, pair.y);
    return;
  }
#pragma unroll 1
  for (int i = 0; i < count; ++i) emit(output, row, col + i, i == 0 ? pair.x : pair.y);
}

// A negative expert is no work.
__device__ __forceinline__ RowTile row_tile(const Product& product, int index) {
  if (!product.matrices.routed()) {
    return {0, index * kMaxGemvRows, min(product.rows - index * kMaxGemvRows, kMaxGemvRows)};
  }
  const Routing& routing = product.matrices.routing;
  const RowTile* tile = routing.tiles + index;
  const RowTile found{__ldcg(&tile->expert), __ldcg(&tile->first), __ldcg(&tile->count)};
  return index < __ldcg(routing.tile_count) ? found : RowTile{-1};
}

template <class F>
__global__ void __maxnreg__(96) by_warp_kernel(const __grid_constant__ ByWarpArgs args) {
  const Product& product = args.product;
  const Matrices& matrices = product.matrices;
  if (matrices.routed() && !args.routing_settled) await_earlier_kernels();
  const RowTile rows = row_tile(product, static_cast<int>(blockIdx.y));
  if (rows.expert < 0) return await_earlier_kernels();
  const int place = rows.first + min(lane_index() / 4, rows.count - 1);
  const int row = matrices.routed() ? __ldcg(matrices.routing.sorted_rows + place) : place;
  const int job = job_of_block(args.first_block, matrices.jobs(), static_cast<int>(blockIdx.x));
  const int block = static_cast<int>(blockIdx.x) - args.first_block[job];
  const int warp = uniform_warp_index();
  const int first_tile = args.splits ? block : (block * block_warps() + warp) * args.run_tiles;
  const MatrixView& matrix = matrices.view(job, rows.expert);
  // The halves of an odd number of tiles both have the middle one.
  const int second_half = matrices.paired ? 0 : matrix.tiles() / 2;
  const Side sides[2] = {{&matrix, first_tile},
                         {&matrices.view(matrices.paired ? 1 : job, rows.expert), second_half + first_tile}};
  const int tiles = min(matrix.tiles() - second_half - first_tile, args.run_tiles);
  if (tiles <= 0) return await_earlier_kernels();
  const auto split_start = [&](int split) { return small_quotient(matrix.units_per_tile() * split, block_warps()); };
  const int first_unit = args.splits ? split_start(warp) : 0;
  const int units = args.splits ? split_start(warp + 1) - first_unit : matrix.units_per_tile();

  const int warp_bytes = kWarpSlots * args.slot_bytes;
  const uint32_t first_slot = shared_address(dynamic_shared()) + warp_index() * warp_bytes;
  Streams<F> streams(sides, first_unit, units, tiles);
#pragma unroll
  for (int slot = 0; slot < kWarpSlots; ++slot) {
    if (slot < streams.left()) streams.fetch_weights(first_slot + slot * args.slot_bytes);
  }
  streams.set_input(lane_index() / 4 < rows.count ? product.input.rows.at(product.input.source_row(row), 0) : nullptr,
                    input_width(product.input, matrix));
  const LaneDecoding decoding(matrix);
  await_earlier_kernels();
#pragma unroll
  for (int slot = 0; slot < kWarpSlots; ++slot) {
    if (streams.left() > 0) streams.fetch_input(first_slot + slot * args.slot_bytes);
    commit_copies();
  }
  allow_next_kernel();

  // The operand has room for eight rows. The spare ones repeat the last.
  const int input_at = 2 * streams.unit_bytes() + min(lane_index() % 8, rows.count - 1) * slot_row_bytes(F::kCodes) +
                       lane_index() / 8 * kChunkBytes;
  const uint32_t both_slots = 2 * first_slot + args.slot_bytes;
  uint32_t slot = first_slot;
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    PairSums<F> sums;
#pragma unroll 1
    for (int unit = 0; unit < units; ++unit, slot = both_slots - slot) {
      await_copies<kWarpSlots - 1>();
      __syncwarp();
      const auto* weights = static_cast<const std::byte*>(__cvta_shared_to_generic(slot));
      UnitReader<F> readers[2] = {{weights, decoding}, {weights + streams.unit_bytes(), decoding}};
      sums.add_units(readers, slot + input_at);
      __syncwarp();
      if (streams.left() > 0) {
        streams.fetch_weights(slot);
        streams.fetch_input(slot);
      }
      commit_copies();
    }
    float4 totals[2] = {sums.of_row(0), sums.of_row(1)};
    const RowPair first(matrix, first_tile + tile);
    const RowPair second(*sides[1].matrix, sides[1].first_tile + tile);
    if (args.splits) add_warps(totals, warp_bytes);
    if (args.splits && warp != 0) return;
    const ProductOutput& output = product.output;
    const int first_col = matrices.first_col[job];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int in_pass = lane_index() % 4 * 2 + which;
      const int own_row = __shfl_sync(kAllLanes, row, 4 * in_pass);
      if (in_pass >= rows.count) continue;
      const float factor = row_factor(output, own_row);
      const float2 low = first.finish(totals[which].x, totals[which].y, factor);
      float2 high = second.finish(totals[which].z, totals[which].w, factor);
      if (matrices.paired) {
        high = {activate(output.gating, low.x, high.x), activate(output.gating, low.y, high.y)};
      } else if (first_tile + tile < second_half) {
        emit_pair(output, own_row, first_col + first.first, 2, low);
      }
      emit_pair(output, own_row, first_col + second.first, second.count, high);
    }
  }
}

}  // namespace

void launch_by_warp(Launcher& launcher, const ByWarpArgs& args, const LaunchShape& shape) {
  with_format(args.product.matrices.views[0].layout, [&]<class F>(F) {
    if constexpr (F::kCommon) launcher.launch(by_warp_kernel<F>, shape, args);
  });
}

}  // namespace nibble::cuda
