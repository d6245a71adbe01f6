#include "backend/cuda/kernels/gemm/gemv.h"
#include "backend/cuda/kernels/gemm/gemv_unit.cuh"

namespace nibble::cuda {
namespace {

// A block's share of the product. One thread works it out early, and gathers here all that the block will need once
// its input is ready: a first look at a kernel's arguments, or at an expert, is a trip to memory.
struct BlockWork {
  MatrixView matrix[2];  // the same twice, unless they are a pair
  ProductInput input;
  ProductOutput output;
  int source_rows[kMaxGemvRows];
  int first_row;
  int first_col;
  int first_tile;
  int tiles;
  int tile_units;
  // In a pair, half of the warps take each matrix.
  bool paired;
  int side_warps;
  int warp_units;
};

struct SharedState {
  BlockWork work;
  alignas(16) float squares[kMaxGemvRows][kMaxGemvWarps];
  uint64_t barriers[kMaxGemvWarps][kMaxGemvSlots];
  volatile bool input_ready;
};
static_assert(sizeof(SharedState) <= kGemvInputAt);

__device__ __forceinline__ SharedState& shared_state() { return as<SharedState>(dynamic_shared()); }

// Leaves no tiles in a block that has nothing to do.
__device__ __forceinline__ void find_work(const GemvArgs& args, BlockWork& work) {
  const Matrices& matrices = args.product.matrices;
  const int pass_blocks = args.first_block[matrices.jobs()];
  const int pass = small_quotient(static_cast<int>(blockIdx.x), pass_blocks);
  const int expert = matrices.routed() ? __ldcg(matrices.routing.expert_of_row + pass) : 0;
  work.tiles = 0;
  if (expert < 0) return;
  const int in_pass = static_cast<int>(blockIdx.x) - pass * pass_blocks;
  const int job = job_of_block(args.first_block, matrices.jobs(), in_pass);
  const int block = in_pass - args.first_block[job];
  const int blocks = args.first_block[job + 1] - args.first_block[job];
  const int second = matrices.paired ? 1 : job;
  const MatrixView matrix = matrices.routed() ? matrices.by_expert[0][expert] : matrices.views[job];
  work.matrix[1] = matrices.routed() ? matrices.by_expert[second & 1][expert] : matrices.views[second];
  work.matrix[0] = matrix;
  work.input = args.product.input;
  work.output = args.product.output;
#pragma unroll 1
  for (int row = 0; row < args.rows; ++row) work.source_rows[row] = args.product.input.source_row(pass + row);
  const int least = small_quotient(matrix.tiles(), blocks);
  const int extra = matrix.tiles() - least * blocks;
  work.first_row = pass;
  work.first_col = matrices.first_col[job];
  work.first_tile = block * least + min(block, extra);
  work.tiles = least + (block < extra ? 1 : 0);
  work.tile_units = matrix.units_per_tile();
  work.paired = matrices.paired;
  work.side_warps = matrices.paired ? block_warps() / 2 : block_warps();
  work.warp_units = small_quotient(work.tiles * work.tile_units + work.side_warps - 1, work.side_warps);
}

// A warp's run of units, which are numbered through the block's tiles of one matrix.
struct Run {
  int warp = uniform_warp_index();
  int side;
  int first_tile;
  int first_unit;  // in that tile
  int units;

  __device__ __forceinline__ explicit Run(const BlockWork& work) : side(warp >= work.side_warps ? 1 : 0) {
    const int begin = (warp - side * work.side_warps) * work.warp_units;
    first_tile = small_quotient(begin, work.tile_units);
    first_unit = begin - first_tile * work.tile_units;
    units = min(work.warp_units, work.tiles * work.tile_units - begin);
  }
};

// A warp's units on their way into shared memory. Each slot has a barrier that says when it is full.
//
// The ring may hold many units that have arrived, but few are ever on their way. More would only lengthen the queues
// in memory, where they hold up the input, and the warps that have fewer.
template <bool kBulk>
class Ring {
 public:
  __device__ __forceinline__ Ring(const GemvArgs& args, const BlockWork& work, const Run& run)
      : next_(work.matrix[run.side].unit(work.first_tile + run.first_tile, run.first_unit)),
        left_(run.units),
        unit_bytes_(work.matrix[0].layout.bytes),
        slots_(min(small_quotient(args.ring_bytes, unit_bytes_), kMaxGemvSlots)),
        depth_(min(gemv_depth(kBulk), slots_)),
        slots_at_(args.rings_at + run.warp * args.ring_bytes),
        barriers_(shared_address(shared_state().barriers[run.warp])),
        policy_(cache_policy(true)) {
    fill_up_to(kBulk ? 2 : depth_);
  }

  __device__ __forceinline__ void fill_up_to(int units) {
#pragma unroll 1
    while (held_ < min(units, slots_)) fetch<0>();
  }

  __device__ __forceinline__ void fill_until_input_ready() {
#pragma unroll 1
    while (held_ < slots_ && left_ > 0) {
      const bool arrived = has_arrived(1);
      if (__any_sync(kAllLanes, shared_state().input_ready)) return;
      if (arrived) fetch<0>();
    }
  }

  __device__ __forceinline__ const std::byte* await_unit() const {
    await_phase(barrier(take_), take_.parity);
    return dynamic_shared() + slots_at_ + take_.slot * unit_bytes_;
  }

  template <int kMinBytes>
  __device__ __forceinline__ void release_unit() {
    advance(take_);
    if (--held_ < depth_ || (left_ > 0 && has_arrived(depth_))) fetch<kMinBytes>();
  }

 private:
  struct Place {
    int slot = 0;
    int parity = 0;
  };

  __device__ __forceinline__ uint32_t barrier(Place place) const { return barriers_ + 8 * place.slot; }

  __device__ __forceinline__ void advance(Place& place) const {
    if (++place.slot == slots_) place = {0, place.parity ^ 1};
  }

  // Whether the unit that was asked for `age` fetches ago is here.
  __device__ __forceinline__ bool has_arrived(int age) const {
    const Place place =
        put_.slot >= age ? Place{put_.slot - age, put_.parity} : Place{put_.slot - age + slots_, put_.parity ^ 1};
    return __all_sync(kAllLanes, phase_is_over(barrier(place), place.parity));
  }

  template <int kMinBytes>
  __device__ __forceinline__ void fetch() {
    __syncwarp();
    const uint32_t to = shared_address(dynamic_shared()) + slots_at_ + put_.slot * unit_bytes_;
    if constexpr (kBulk) {
      if (left_ > 0 && is_elected_lane()) {
        arrive_expecting(barrier(put_), unit_bytes_);
        copy_bulk(to, next_, unit_bytes_, barrier(put_), policy_);
      }
    } else if (left_ > 0) {
      constexpr int kWarpBytes = kWarpLanes * kChunkBytes;
      const int lane_at = lane_index() * kChunkBytes;
#pragma unroll
      for (int at = 0; at < kMinBytes; at += kWarpBytes) copy_chunk(to + lane_at + at, next_ + lane_at + at);
#pragma unroll 1
      for (int at = kMinBytes + lane_at; at < unit_bytes_; at += kWarpBytes) copy_chunk(to + at, next_ + at);
      arrive_after_copies(barrier(put_));
    }
    next_ += unit_bytes_;
    --left_;
    ++held_;
    advance(put_);
  }

  const std::byte* next_;
  int left_;  // to fetch
  int unit_bytes_;
  int slots_;
  int depth_;  // units on their way
  int slots_at_;
  uint32_t barriers_;
  uint64_t policy_;
  int held_ = 0;  // fetched and not yet released
  Place take_;
  Place put_;
};

// The norm's factor is left for the end, so that the input is read only once. A thread starts all its loads, as far as
// its registers go, before it waits for any.
__device__ __forceinline__ void stage_row(const BlockWork& work, int row) {
  const ProductInput& input = work.input;
  const MatrixView& matrix = work.matrix[0];
  const int32_t* order = input.staged ? nullptr : matrix.column_order;
  const int width = input_width(input, matrix);
  const int stride = 8 * block_threads();
  const uint32_t boost = input_boost(matrix.layout.codes);
  std::byte* staged = dynamic_shared() + kGemvInputAt + row * (matrix.cols + kGemvRowPadding) * 2;
  const auto put = [&](int col, uint4 pairs) { as<uint4>(staged + 2 * col) = boosted(pairs, boost); };
  const std::byte* source = input.rows.at(work.source_rows[row], 0);
  int col = 8 * thread_index();
  if (order == nullptr && !input.rows.float32 && !input.norm.enabled) {
    constexpr int kBatch = 4;
#pragma unroll 1
    while (col + 8 <= width) {
      uint4 pairs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (col + i * stride + 8 <= width) pairs[i] = __ldcg(&as<uint4>(source + 2 * (col + i * stride)));
      }
#pragma unroll
      for (int i = 0; i < kBatch && col + 8 <= width; ++i, col += stride) put(col, pairs[i]);
    }
  } else if (order == nullptr && col + stride < width) {
    warm_line(source + (col + stride) * input.rows.element_bytes());
    if (input.norm.weight != nullptr) warm_line(input.norm.weight + col + stride);
  }
  float squares = 0;
#pragma unroll 1
  for (; col < matrix.cols; col += stride) {
    put(col, read_columns(input, order, width, work.source_rows[row], col, squares).packed());
  }
  if (!input.norm.enabled) return;
  squares = warp_sum(squares);
  if (lane_index() == 0) shared_state().squares[row][warp_index()] = squares;
}

// The sums of a tile from one warp: [row][tile row]. No other pair has the same tile + warp, as both only ascend.
__device__ __forceinline__ float* tile_sums(const GemvArgs& args, int side, int tile, int warp) {
  return &as<float>(dynamic_shared() + args.sums_at) +
         (side * shared_state().work.tiles + tile + warp) * args.rows * kTileRows;
}

template <class F, bool kBulk>
__device__ __forceinline__ void multiply_run(const GemvArgs& args, const Run& run, const LaneDecoding& decoding,
                                             Ring<kBulk>& ring) {
  const BlockWork& work = shared_state().work;
  const int lane = lane_index();
  // The operand has room for eight rows. The spare ones repeat the last.
  const uint32_t input = shared_address(dynamic_shared()) + kGemvInputAt +
                         min(lane % 8, args.rows - 1) * (work.matrix[0].cols + kGemvRowPadding) * 2 +
                         lane / 8 * kChunkBytes;
  for (int tile = run.first_tile, unit = run.first_unit, left = run.units; left > 0; ++tile, unit = 0) {
    const int end = min(work.tile_units, unit + left);
    left -= end - unit;
    float sums[4] = {};
#pragma unroll 1
    for (; unit < end; ++unit) {
      multiply_unit(UnitReader<F>(ring.await_unit(), decoding), input + unit * F::kSteps * kStepCols * 2, sums);
      ring.template release_unit<F::kCodeBytes>();
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane % 4 * 2 + i;
      float* to = tile_sums(args, run.side, tile, run.warp) + row * kTileRows + lane / 4 * 2;
      if (row < args.rows) *reinterpret_cast<float2*>(to) = unboosted<F>(sums[i], sums[i + 2]);
    }
  }
}

__device__ __forceinline__ void write_result(const GemvArgs& args, int tile, int row, int tile_row) {
  const BlockWork& work = shared_state().work;
  const int matrix_row = (work.first_tile + tile) * kTileRows + tile_row;
  if (matrix_row >= work.matrix[0].rows) return;
  float squares = 0;
#pragma unroll
  for (int warp = 0; warp < kMaxGemvWarps; ++warp) squares += shared_state().squares[row][warp];
  const float factor =
      row_factor(work.output, work.first_row + row) * norm_factor(work.input.norm, squares, work.matrix[0].inputs);
  const int first_warp = small_quotient(tile * work.tile_units, work.warp_units);
  const int last_warp = small_quotient((tile + 1) * work.tile_units - 1, work.warp_units);
  const auto result = [&](int side) {
    const float* sums = tile_sums(args, side, tile, side * work.side_warps) + row * kTileRows + tile_row;
    float sum = 0;
#pragma unroll 4
    for (int warp = first_warp; warp <= last_warp; ++warp) sum += sums[warp * args.rows * kTileRows];
    return sum * factor * row_scale(work.matrix[side], matrix_row) + bias_at(work.matrix[side], matrix_row);
  };
  const float first = result(0);
  emit(work.output, work.first_row + row, work.first_col + matrix_row,
       work.paired ? activate(work.output.gating, first, result(1)) : first);
}

template <bool kBulk>
__global__ void __launch_bounds__(kMaxGemvWarps* kWarpLanes, 2) gemv_kernel(const __grid_constant__ GemvArgs args) {
  const int thread = thread_index();
  warm_arguments(args);
  if (thread < kMaxGemvWarps * kMaxGemvSlots) {
    init_barrier(shared_address(shared_state().barriers) + 8 * thread, kBulk ? 1 : kWarpLanes);
    if (thread < kMaxGemvRows * kMaxGemvWarps) {
      shared_state().squares[thread / kMaxGemvWarps][thread % kMaxGemvWarps] = 0;
    }
    if constexpr (kBulk) fence_shared_for_engines(true);
  }
  if (args.product.matrices.routed() && !args.settled.routing) await_earlier_kernels();
  if (thread == 0) {
    find_work(args, shared_state().work);
    shared_state().input_ready = false;
  }
  __syncthreads();
  const BlockWork& work = shared_state().work;
  if (work.tiles == 0) return await_earlier_kernels();

  const Run run(work);
  Ring<kBulk> ring(args, work, run);
  const LaneDecoding decoding(work.matrix[0]);
  if (blockIdx.x % 32 == 0) prefetch_array(work.input.norm.weight, work.matrix[0].inputs * 4);
  // Waiting blocks a warp, so one does it for the others, which meanwhile fetch weights.
  const bool watches = run.warp == block_warps() - 1;
  if (args.settled.input) {
    __threadfence();  // drops what the multiprocessor has cached of the input's earlier values
  } else {
    if (kBulk && !watches) ring.fill_until_input_ready();
    await_earlier_kernels();
    shared_state().input_ready = true;
  }
  if (args.small) allow_next_kernel();
#pragma unroll 1
  for (int row = 0; row < args.rows; ++row) stage_row(work, row);
  __syncthreads();
  // Any sooner, and the next kernel's weights would hold up the input. This also settles the routing for it.
  allow_next_kernel();
  ring.fill_up_to(watches ? kMaxGemvSlots : gemv_depth(kBulk));
  with_format(work.matrix[0].layout, [&]<class F>(F) { multiply_run<F>(args, run, decoding, ring); });
  if (const Lookahead& next = args.lookahead; kBulk && next.piece_bytes != 0 && is_elected_lane()) {
    prefetch_bulk(next.weights + (static_cast<int>(blockIdx.x) * block_warps() + run.warp) * next.stride,
                  next.piece_bytes);
  }
  __syncthreads();
#pragma unroll 1
  for (int index = thread / kTileRows; index < work.tiles * args.rows; index += block_threads() / kTileRows) {
    const int tile = small_quotient(index, args.rows);
    write_result(args, tile, index - tile * args.rows, thread % kTileRows);
  }
  if (args.settled.input) await_earlier_kernels();
}

}  // namespace

void launch_gemv(Launcher& launcher, const GemvArgs& args, const LaunchShape& shape) {
  launcher.launch(args.bulk ? gemv_kernel<true> : gemv_kernel<false>, shape, args);
}

}  // namespace nibble::cuda
