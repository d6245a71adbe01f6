#include "backend/cuda/kernels/gemm/product_io.cuh"
#include "backend/cuda/kernels/lora/lora.h"

// Both of LoRA's products in one kernel, which runs beside the base's product and waits for it only to add the results.
// So a decoding step gains one short link in its chain of kernels for each product.
//
// The first blocks shrink: each takes 16 ranks of a tile over a part of the columns. The later ones expand, once their
// tile's counter says that all its parts are there. Blocks start in order, so none waits for one that has not started.
//
// A tile's rows are those of the tensor cores' first operand. The order of a sum's terms is free, and so is that of the
// output's columns, which lets each lane load and store neighbours with no shared memory between.
namespace nibble::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kTileRanks = 16;
constexpr int kChunkCols = LoraFactors::kColumnMultiple;  // an octet for each lane of a quad
constexpr int kShrinkChunks = 2;                          // that a warp loads at once
constexpr int kShrinkCols = kWarps * kShrinkChunks * kChunkCols;
constexpr int kMaxSplits = 16;
constexpr int kPartialFloats = kTileRanks + 1;  // of a row: its sums, and then its squares
static_assert(kThreads == kLoraTileRows * kTileRanks);

struct FusedArgs {
  LoraProduct product;
  LoraPlan plan;
  float* partials = nullptr;
  uint32_t* counters = nullptr;
  bool settled = false;

  constexpr int expand_blocks() const { return plan.first_block[product.jobs()]; }
  constexpr float* partial(int tile, int block, int row) const {
    return partials + ((int64_t{tile} * plan.shrink_blocks + block) * plan.tile_rows + row) * kPartialFloats;
  }
};

// A block's tile, as one lane sees it.
struct Tile {
  int index;
  int expert = 0;
  int count;
  int rows[2];  // the lane's quad has the tile's rows g and g + 8
  const uint16_t* slot = nullptr;

  __device__ __forceinline__ Tile(const LoraProduct& product, int tile) : index(tile) {
    int number = kAbsent;
    if (product.routed()) {
      expert = __ldcg(product.expert_of_row + tile);
      number = product.step.slot_of_row[tile / product.choices];
      count = expert < 0 ? 0 : 1;
      rows[0] = rows[1] = tile;
    } else {
      const LoraTile& listed = product.step.tiles[tile];
      number = listed.slot;
      count = listed.count;
      rows[0] = listed.rows[lane_index() / 4];
      rows[1] = listed.rows[lane_index() / 4 + 8];
    }
    if (number != kAbsent && count != 0) slot = &as<uint16_t>(product.slots + number * product.slot_bytes);
  }
};

// Hands on the rows with a constant type, so that no branch keeps their loads apart.
template <class Body>
__device__ __forceinline__ void with_type(const Rows& rows, const Body& body) {
  if (rows.float32) {
    body(Rows{rows.data, rows.stride, true});
  } else {
    body(Rows{rows.data, rows.stride, false});
  }
}

// Some columns of some rows of a factor. The whole block takes part.
__device__ __forceinline__ void prefetch_factor(const uint16_t* factor, int stride, int ranks, int first, int cols) {
  constexpr int kLineCols = kLineBytes / 2;
  const int lines = cols / kLineCols;
#pragma unroll 1
  for (int line = thread_index(); line < ranks * lines; line += kThreads) {
    const int k = small_quotient(line, lines);
    const int col = first + (line - k * lines) * kLineCols;
    if (col < stride) prefetch_line(factor + k * stride + col);
  }
}

// What is loaded past the end of a row or of the ranks is the last again, and is not used.
__device__ __forceinline__ void shrink_columns(const FusedArgs& args, const Tile& tile, const Rows& input,
                                               const uint16_t* a, const LoraFactors& factors, int ranks, int split,
                                               float (&sums)[2][4], float (&squares)[2]) {
  const float* norm = args.product.input.norm.weight;
  const int last_octet = (factors.inputs - 1) / 8 * 8;
  const int quad = lane_index() / 4;
  const int source_rows[2] = {args.product.input.source_row(tile.rows[0]), args.product.input.source_row(tile.rows[1])};
#pragma unroll 1
  for (int first = split * kShrinkCols + warp_index() * kShrinkChunks * kChunkCols; first < factors.inputs;
       first += args.plan.splits * kShrinkCols) {
#pragma unroll
    for (int chunk = 0; chunk < kShrinkChunks; ++chunk) {
      const int col = first + chunk * kChunkCols + lane_index() % 4 * 8;
      const int loaded = min(col, last_octet);
      const Octet weights = norm == nullptr ? Octet{{1, 1, 1, 1, 1, 1, 1, 1}} : Octet::from_floats(norm + loaded);
      uint4 factor[2];
      uint4 values[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        factor[half] =
            __ldg(reinterpret_cast<const uint4*>(a + min(quad + 8 * half, ranks - 1) * factors.a_stride() + loaded));
        Octet octet = Octet::load(input, source_rows[half], loaded);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const bool present = col + i < factors.inputs;
          squares[half] += present ? octet.values[i] * octet.values[i] : 0;
          octet.values[i] = present ? octet.values[i] * weights.values[i] : 0;
        }
        values[half] = octet.packed();
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma(sums[half], {values[0].x, values[1].x, values[0].y, values[1].y}, factor[half].x, factor[half].y);
        mma(sums[half], {values[0].z, values[1].z, values[0].w, values[1].w}, factor[half].z, factor[half].w);
      }
    }
  }
}

// Blocks are numbered by operand, tile of ranks and split.
__device__ __forceinline__ void shrink(const FusedArgs& args, const Tile& tile, int block) {
  __shared__ float warp_sums[kWarps][kLoraTileRows][kPartialFloats];
  const LoraPlan& plan = args.plan;
  const int unit = small_quotient(block, plan.splits);
  const int split = block - unit * plan.splits;
  const int operand = small_quotient(unit, plan.rank_tiles);
  const int first_rank = (unit - operand * plan.rank_tiles) * kTileRanks;
  const LoraFactors factors = args.product.operands[operand].of(tile.expert);
  const int ranks = min(factors.rank - first_rank, kTileRanks);
  const uint16_t* a = tile.slot + factors.a_offset + first_rank * factors.a_stride();
  if (args.settled) {
    __threadfence();  // drops what the multiprocessor has cached of the input's earlier values
  } else {
    prefetch_factor(a, static_cast<int>(factors.a_stride()), ranks, split * kShrinkCols, kShrinkCols);
    await_earlier_kernels();
  }
  if (ranks > 0) {
    float sums[2][4] = {};
    float squares[2] = {};
    with_type(args.product.input.rows,
              [&](const Rows& input) { shrink_columns(args, tile, input, a, factors, ranks, split, sums, squares); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* own = warp_sums[warp_index()][lane_index() / 4 + 8 * half];
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i / 2 * 8 + lane_index() % 4 * 2 + i % 2] = sums[i / 2][2 * half + i % 2];
      const float row_squares = quad_sum(squares[half]);
      if (lane_index() % 4 == 0) own[kTileRanks] = row_squares;
    }
    __syncthreads();
#pragma unroll 1
    for (int at = thread_index(); at < tile.count * kPartialFloats; at += kThreads) {
      float sum = 0;
#pragma unroll
      for (const auto& of_warp : warp_sums) sum += (&of_warp[0][0])[at];
      __stcg(args.partial(tile.index, block, 0) + at, sum);
    }
    __syncthreads();
  }
  if (thread_index() == 0) count_in_order(args.counters + tile.index, plan.shrink_blocks + args.expand_blocks() - 1);
}

// [side][row][rank] in bf16.
__device__ __forceinline__ uint16_t* shared_low(const LoraPlan& plan, int side, int row) {
  return &as<uint16_t>(dynamic_shared()) + (side * kLoraTileRows + row) * plan.rank_tiles * kTileRanks;
}

// Adds up the splits. A thread takes one rank of one row. The last block to pass leaves the counter at zero.
template <int kSides>
__device__ __forceinline__ void gather_low(const FusedArgs& args, const Tile& tile, int job,
                                           const LoraFactors (&factors)[kSides]) {
  const LoraPlan& plan = args.plan;
  if (thread_index() == 0) {
    const volatile uint32_t* counter = args.counters + tile.index;
    while (*counter < static_cast<uint32_t>(plan.shrink_blocks)) __nanosleep(40);
    __threadfence();
    atomicInc(args.counters + tile.index, plan.shrink_blocks + args.expand_blocks() - 1);
  }
  __syncthreads();
  const int row = thread_index() / kTileRanks;
  const float factor = row_factor(args.product.output, tile.rows[0]);
#pragma unroll 1
  for (int rank_tile = 0; rank_tile < plan.rank_tiles; ++rank_tile) {
    const int k = rank_tile * kTileRanks + thread_index() % kTileRanks;
    float sums[kSides] = {};
    float squares[kSides] = {};
#pragma unroll 1
    for (int first = 0; first < plan.splits && row < tile.count; first += 8) {
#pragma unroll
      for (int i = 0; i < 8 * kSides; ++i) {
        const int side = i % kSides;
        const int split = first + i / kSides;
        const int block = ((job + side) * plan.rank_tiles + rank_tile) * plan.splits + min(split, plan.splits - 1);
        const float* partial = args.partial(tile.index, block, row);
        const float sum = __ldcg(partial + k % kTileRanks);
        const float square = __ldcg(partial + kTileRanks);
        sums[side] += split < plan.splits ? sum : 0;
        squares[side] += split < plan.splits ? square : 0;
      }
    }
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      const float low = sums[side] * factor * norm_factor(args.product.input.norm, squares[side], factors[side].inputs);
      shared_low(plan, side, row)[k] = to_bf16(row < tile.count && k < factors[side].rank ? low : 0);
    }
  }
  __syncthreads();
}

// Gives the lane an octet of each of its two rows, of the chunk that starts at `first`.
__device__ __forceinline__ void expand_chunk(const LoraPlan& plan, const Tile& tile, int side,
                                             const LoraFactors& factors, int first, Octet (&results)[2]) {
  const int quad = lane_index() / 4;
  float sums[4][4] = {};
#pragma unroll 1
  for (int first_rank = 0; first_rank < factors.rank && tile.slot != nullptr; first_rank += kTileRanks) {
    const int k = first_rank + lane_index() % 4 * 4;
    uint2 b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t at = factors.b_offset() + min(k + i, factors.rank - 1) * factors.b_stride() + first + 4 * quad;
      b[i] = __ldg(reinterpret_cast<const uint2*>(tile.slot + at));
    }
    const uint2 upper = *reinterpret_cast<const uint2*>(shared_low(plan, side, quad) + k);
    const uint2 lower = *reinterpret_cast<const uint2*>(shared_low(plan, side, quad + 8) + k);
#pragma unroll
    for (int col = 0; col < 4; ++col) {
      const auto pair = [&](int i) {
        return __byte_perm(col < 2 ? b[i].x : b[i].y, col < 2 ? b[i + 1].x : b[i + 1].y,
                           col % 2 == 0 ? 0x5410 : 0x7632);
      };
      mma(sums[col], {upper.x, lower.x, upper.y, lower.y}, pair(0), pair(2));
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) results[i / 8].values[i % 8] = sums[i % 4][i / 4];
}

// With `kWhole`, the lane's octets are aligned and lie within the matrix.
template <int kSides, bool kWhole>
__device__ __forceinline__ void finish_octets(const LoraProduct& product, const Tile& tile, const Rows& sums, int job,
                                              int col, int count, Octet (&results)[kSides][2]) {
#pragma unroll
  for (int at = 0; at < 2 * kSides; ++at) {
    const int row = tile.rows[at % 2];
    const int first = product.first_col[job + at / 2] + col;
    const Octet base = kWhole ? Octet::load(sums, row, first) : Octet{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      results[at / 2][at % 2].values[i] += kWhole ? base.values[i] : i < count ? load(sums, row, first + i) : 0;
    }
  }
  const Rows output = kSides == 2 ? product.output.rows : sums.from_column(product.first_col[job]);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (lane_index() / 4 + 8 * half >= tile.count) continue;
    Octet& octet = results[0][half];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (kSides == 2) {
        octet.values[i] = activate(product.output.gating, octet.values[i], results[kSides - 1][half].values[i]);
      }
      if (!kWhole && i < count) store(output, tile.rows[half], col + i, octet.values[i]);
    }
    if (kWhole) octet.store(output, tile.rows[half], col);
  }
}

template <int kSides>
__device__ __forceinline__ void expand(const FusedArgs& args, const Tile& tile, int block) {
  const LoraProduct& product = args.product;
  const LoraPlan& plan = args.plan;
  const int job = kSides == 2 ? 0 : job_of_block(plan.first_block, product.count, block);
  const int begin = (block - plan.first_block[job]) * plan.block_cols;
  LoraFactors factors[kSides];
#pragma unroll
  for (int side = 0; side < kSides; ++side) {
    const LoraFactors& own = factors[side] = product.operands[job + side].of(tile.expert);
    if (tile.slot == nullptr) continue;
    prefetch_factor(tile.slot + own.b_offset(), static_cast<int>(own.b_stride()), own.rank, begin, plan.block_cols);
  }
  if (!args.settled) await_earlier_kernels();
  if (tile.slot != nullptr) gather_low(args, tile, job, factors);
  const int end = min(begin + plan.block_cols, factors[0].outputs);
#pragma unroll 1
  for (int first = begin + warp_index() * kChunkCols; first < end; first += kWarps * kChunkCols) {
    Octet results[kSides][2];
#pragma unroll
    for (int side = 0; side < kSides; ++side) expand_chunk(plan, tile, side, factors[side], first, results[side]);
    await_earlier_kernels();
    const int col = first + lane_index() % 4 * 8;
    if (col + 8 <= end && product.first_col[job] % 8 == 0) {
      with_type(product.sums,
                [&](const Rows& sums) { finish_octets<kSides, true>(product, tile, sums, job, col, 8, results); });
    } else {
      finish_octets<kSides, false>(product, tile, product.sums, job, col, end - col, results);
    }
    __syncwarp();
  }
}

template <int kSides>
__global__ void __launch_bounds__(kThreads, 3) lora_kernel(const __grid_constant__ FusedArgs args) {
  allow_next_kernel();
  warm_arguments(args);
  if (args.product.routed() && !args.settled) await_earlier_kernels();
  const int first_to_expand = args.plan.tiles * args.plan.shrink_blocks;
  const bool shrinks = static_cast<int>(blockIdx.x) < first_to_expand;
  const int place = static_cast<int>(blockIdx.x) - (shrinks ? 0 : first_to_expand);
  const int tile_blocks = shrinks ? args.plan.shrink_blocks : args.expand_blocks();
  const Tile tile(args.product, place / tile_blocks);
  if (shrinks) {
    if (tile.slot != nullptr) shrink(args, tile, place % tile_blocks);
  } else if (kSides == 2 ? tile.count != 0 : tile.slot != nullptr) {
    // Rows without an adapter still need a pair's activation.
    expand<kSides>(args, tile, place % tile_blocks);
  }
  if (blockIdx.x == gridDim.x - 1) await_earlier_kernels();
}

}  // namespace

// Few tiles are cut finely, so that each block makes only one trip to memory.
LoraPlan::LoraPlan(const GpuLimits& limits, const LoraProduct& product)
    : tiles(product.routed() ? product.rows : product.step.tile_count),
      tile_rows(product.routed() ? 1 : kLoraTileRows),
      rank_tiles(divide_up(product.max_rank(), kTileRanks)) {
  constexpr int kMaxBlockCols = 2048;
  const int wanted = std::max(2 * limits.multiprocessors / tiles, 1);
  const int units = product.count * rank_tiles;
  splits = std::clamp(wanted / units, 1,
                      std::min(divide_up(product.operands[0].factors.inputs, kShrinkCols), int{kMaxSplits}));
  shrink_blocks = units * splits;
  for (block_cols = kWarps * kChunkCols;; block_cols *= 2) {
    for (int job = 0; job < product.jobs(); ++job) {
      const LoraFactors& factors = product.operands[job].factors;
      const bool idle = factors.rank == 0 && !product.paired;
      first_block[job + 1] = first_block[job] + (idle ? 0 : divide_up(factors.outputs, block_cols));
    }
    if (first_block[product.jobs()] <= wanted * 3 / 2 || block_cols == kMaxBlockCols) break;
  }
}

int64_t LoraPlan::partial_bytes() const { return int64_t{tiles} * shrink_blocks * tile_rows * kPartialFloats * 4; }

void add_lora(Launcher& launcher, const LoraProduct& product, const LoraPlan& plan, float* partials, uint32_t* counters,
              bool settled) {
  const FusedArgs args{product, plan, partials, counters, settled};
  const int low_bytes = (product.paired ? 2 : 1) * kLoraTileRows * plan.rank_tiles * kTileRanks * 2;
  launcher.launch(product.paired ? lora_kernel<2> : lora_kernel<1>,
                  {dim3(plan.tiles * (plan.shrink_blocks + args.expand_blocks())), kThreads, low_bytes}, args);
}

}  // namespace nibble::cuda
