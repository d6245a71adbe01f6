#include <algorithm>

#include "backend/cuda/kernels/product_io.cuh"

// The product for a few rows, where nothing matters but streaming the weights.
//
// A block owns some whole tiles, so that no sum crosses blocks. It deals their units out evenly, and each warp streams
// its run of them through a ring of its own in shared memory, with no barrier. The rings are filled while the kernel
// before is still running; a block takes half a multiprocessor to leave room for that.
namespace nibble::cuda {
namespace {

constexpr int kMostRows = 4;
constexpr int kMostWarps = 16;
constexpr int kMostDepth = 6;
constexpr int kMostBlockTiles = 32;
constexpr int kMostUnitBytes = unit_code_bytes(CodeKind::f32);
// The input is multiplied by 2 to this power to meet raw codes, or their products would underflow.
constexpr int kInputBoost = 80;
constexpr int kRowPadding = 8;  // elements; it puts the input's rows in different banks

struct GemvArgs {
  Product product;
  JobBlocks first_block{};
  int rows = 0;  // for each block
  bool routing_settled = false;
  int late = 0;
  int prefetch_bytes = 0;  // beyond its ring, for each warp
  // Shared memory holds the input in bf16, each warp's sums of squares, its sums for each tile, and the rings.
  int squares_at = 0;
  int sums_at = 0;
  int rings_at = 0;
  int ring_bytes = 0;
};

// A block's share. Its units are numbered through the first matrix's tiles and then, in a pair, the second's.
struct Share {
  const MatrixView* first = nullptr;
  const MatrixView* second = nullptr;
  int first_col = 0;
  int first_tile = 0;
  int tiles = 0;
  int tile_units = 0;
  int units = 0;
  int warp_units = 0;
};

__device__ __forceinline__ Share find_share(const GemvArgs& args, int expert) {
  const Matrices& matrices = args.product.matrices;
  const int job = job_of_block(args.first_block, matrices.jobs(), static_cast<int>(blockIdx.x));
  const int block = static_cast<int>(blockIdx.x) - args.first_block[job];
  const int blocks = args.first_block[job + 1] - args.first_block[job];
  Share share{.first = &matrices.view(job, expert),
              .second = &matrices.view(matrices.paired ? 1 : job, expert),
              .first_col = matrices.first_col[job]};
  share.first_tile = share.first->tiles() * block / blocks;
  share.tiles = share.first->tiles() * (block + 1) / blocks - share.first_tile;
  share.tile_units = share.first->units_per_tile();
  share.units = share.tiles * share.tile_units * (matrices.paired ? 2 : 1);
  share.warp_units = divide_up(share.units, block_warps());
  return share;
}

// One warp's units on their way into shared memory.
class Ring {
 public:
  __device__ __forceinline__ Ring(const GemvArgs& args, const Share& share)
      : slots_(dynamic_shared() + args.rings_at + warp_index() * args.ring_bytes),
        unit_bytes_(share.first->layout.bytes),
        depth_(min(args.ring_bytes / unit_bytes_, kMostDepth)) {
    const int begin = warp_index() * share.warp_units;
    const int first_units = share.tiles * share.tile_units;
    const std::byte* second = share.second->unit(share.first_tile, 0) + lane_index() * kChunkBytes;
    left_ = min(share.warp_units, share.units - begin);
    left_at_second_ = left_ - (first_units - begin);
    second_ = second;
    next_ = begin < first_units ? share.first->unit(share.first_tile, begin) + lane_index() * kChunkBytes
                                : second + int64_t{begin - first_units} * unit_bytes_;
  }

  __device__ __forceinline__ void fill() {
    for (int slot = 0; slot < depth_; ++slot) refill<0, kMostUnitBytes>();
  }

  __device__ __forceinline__ void prefetch(int prefetch_bytes) const {
    const int contiguous = left_ > left_at_second_ ? left_ - max(left_at_second_, 0) : left_;
    const int bytes = min(contiguous * unit_bytes_, prefetch_bytes);
    if (lane_index() == 0 && bytes > 0 && left_ != left_at_second_) prefetch_bulk(next_, bytes);
  }

  __device__ __forceinline__ const std::byte* await_unit() const {
    await_copies(depth_ - 1);
    __syncwarp();
    return slots_ + slot_at_;
  }

  // Starts the next unit on its way to the slot just read. Its size is known to lie between two bounds.
  template <int kLeastBytes, int kMostBytes>
  __device__ __forceinline__ void refill() {
    constexpr int kWarpBytes = kWarpLanes * kChunkBytes;
    if (left_ > 0) {
      if (left_ == left_at_second_) next_ = second_;
      const int lane_at = lane_index() * kChunkBytes;
      const uint32_t to = shared_address(slots_) + slot_at_ + lane_at;
#pragma unroll
      for (int at = 0; at < kMostBytes; at += kWarpBytes) {
        if (at < kLeastBytes || at + lane_at < unit_bytes_) copy_chunk(to + at, next_ + at);
      }
      next_ += unit_bytes_;
      --left_;
    }
    commit_copies();
    slot_at_ = slot_at_ == (depth_ - 1) * unit_bytes_ ? 0 : slot_at_ + unit_bytes_;
  }

 private:
  std::byte* slots_;
  int unit_bytes_;
  int depth_;
  int slot_at_ = 0;
  int left_;
  int left_at_second_;
  const std::byte* next_;
  const std::byte* second_;
};

// The norm's factor is left for the end, so that the input is read only once.
__device__ __forceinline__ void stage_rows(const GemvArgs& args, const MatrixView& matrix, int first_row) {
  const ProductInput& input = args.product.input;
  const int32_t* order = input.staged ? nullptr : matrix.column_order;
  const int width = input_width(input, matrix);
  const int cols = matrix.cols;
  const bool boosted = raw_exponent(matrix.layout.codes) != 0;
  const auto each_chunk = [&](int row, const auto& take) {
    std::byte* staged = dynamic_shared() + row * (cols + kRowPadding) * 2;
    for (int col = 8 * thread_index(); col < cols; col += 8 * block_threads()) take(col, as<uint4>(staged + 2 * col));
  };
  const auto boost = [&](uint4 pairs) {
    const uint32_t factor = bf16_pair_power_of_two(boosted ? kInputBoost : 0);
    return uint4{multiply_bf16(pairs.x, factor), multiply_bf16(pairs.y, factor), multiply_bf16(pairs.z, factor),
                 multiply_bf16(pairs.w, factor)};
  };
  if (!input.rows.float32 && !input.norm.enabled && order == nullptr) {
    for (int row = 0; row < args.rows; ++row) {
      const std::byte* source = input.rows.at(input.source_row(first_row + row), 0);
      each_chunk(row, [&](int col, uint4& to) {
        copy_chunk(shared_address(&to), source + (col < width ? 2 * col : 0), 2 * min(max(width - col, 0), 8));
      });
    }
    commit_copies();
    await_copies<0>();
    for (int row = 0; row < args.rows && boosted; ++row)
      each_chunk(row, [&](int /*col*/, uint4& to) { to = boost(to); });
  } else {
    for (int row = 0; row < args.rows; ++row) {
      const int source_row = input.source_row(first_row + row);
      float squares = 0;
      each_chunk(row, [&](int col, uint4& to) {
        to = boost(read_columns(input, order, width, source_row, col, squares).packed());
      });
      squares = warp_sum(squares);
      if (lane_index() == 0)
        (&as<float>(dynamic_shared() + args.squares_at))[row * kMostWarps + warp_index()] = squares;
    }
  }
  __syncthreads();
}

// The sums of a tile from one warp: [row][tile row]. No other pair has the same tile + warp, as both only ascend.
__device__ __forceinline__ float* tile_sums(const GemvArgs& args, int tile, int warp) {
  return &as<float>(dynamic_shared() + args.sums_at) + (tile + warp) * args.rows * kTileRows;
}

// Scales are applied to each group's sum, in float32. `input` is the lane's address for load_matrices().
template <class F>
__device__ __forceinline__ void multiply_unit(UnitReader<F> reader, uint32_t input, float (&sums)[4]) {
  uint32_t b[4];
#pragma unroll
  for (int group = 0; group < F::kGroups; ++group) {
    const float2 scales = reader.scales(group);
    float group_sums[4] = {};
    // The tensor cores have time to spare, and take off the zero points too.
    float zero_sums[4] = {};
    uint32_t zeros[4] = {};
    if constexpr (F::kInteger) {
      zeros[0] = zeros[2] = reader.negated_zero(group, 0);
      zeros[1] = zeros[3] = reader.negated_zero(group, 1);
    }
#pragma unroll
    for (int step = group * F::kGroupSteps; step < (group + 1) * F::kGroupSteps; ++step) {
      if (step % 2 == 0) load_matrices(b, input + step * kStepCols * 2);
      uint32_t a[4];
      reader.read_step(step, a);
      mma(group_sums, a, b[step % 2 * 2], b[step % 2 * 2 + 1]);
      if constexpr (F::kInteger) mma(zero_sums, zeros, b[step % 2 * 2], b[step % 2 * 2 + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] += (F::kInteger ? group_sums[i] + zero_sums[i] : group_sums[i]) * (i < 2 ? scales.x : scales.y);
    }
  }
}

template <class F>
__device__ __forceinline__ void multiply_units(const GemvArgs& args, const Share& share, Ring& ring) {
  constexpr int kShortfall = F::kRawExponent == 0 ? 0 : -F::kRawExponent - kInputBoost;
  constexpr float kFirstFactor = power_of_two(kShortfall);
  constexpr float kSecondFactor = power_of_two(kShortfall - F::kSecondRowShift);
  const int lane = lane_index();
  const LaneDecoding decoding(*share.first);
  // The operand has room for eight rows. The spare ones repeat the last.
  const uint32_t input = shared_address(dynamic_shared()) +
                         min(lane % 8, args.rows - 1) * (share.first->cols + kRowPadding) * 2 + lane / 8 * kChunkBytes;
  const int begin = warp_index() * share.warp_units;
  int left = min(share.warp_units, share.units - begin);
  int unit = begin % share.tile_units;
  for (int tile = begin / share.tile_units; left > 0; ++tile, unit = 0) {
    const int end = min(share.tile_units, unit + left);
    left -= end - unit;
    float sums[4] = {};
#pragma unroll 1
    for (; unit < end; ++unit) {
      multiply_unit(UnitReader<F>(ring.await_unit(), decoding), input + unit * F::kSteps * kStepCols * 2, sums);
      __syncwarp();
      ring.refill<F::kCodeBytes, F::kMostBytes>();
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = lane % 4 * 2 + i;
      float* to = tile_sums(args, tile, warp_index()) + row * kTileRows + lane / 4 * 2;
      if (row < args.rows) *reinterpret_cast<float2*>(to) = {sums[i] * kFirstFactor, sums[i + 2] * kSecondFactor};
    }
  }
}

__device__ __forceinline__ void write_results(const GemvArgs& args, const Share& share, int first_row) {
  const Product& product = args.product;
  for (int index = thread_index(); index < share.tiles * args.rows * kTileRows; index += block_threads()) {
    const int tile = index / kTileRows / args.rows;
    const int row = index / kTileRows % args.rows;
    const int matrix_row = (share.first_tile + tile) * kTileRows + index % kTileRows;
    if (matrix_row >= share.first->rows) continue;
    float factor = row_factor(product.output, first_row + row);
    if (product.input.norm.enabled) {
      const float* warp_squares = &as<float>(dynamic_shared() + args.squares_at) + row * kMostWarps;
      float squares = 0;
      for (int warp = 0; warp < block_warps(); ++warp) squares += warp_squares[warp];
      factor *= norm_factor(product.input.norm, squares, share.first->inputs);
    }
    const auto result = [&](const MatrixView& matrix, int share_tile) {
      const int last_warp = ((share_tile + 1) * share.tile_units - 1) / share.warp_units;
      float sum = 0;
      for (int warp = share_tile * share.tile_units / share.warp_units; warp <= last_warp; ++warp) {
        sum += tile_sums(args, share_tile, warp)[row * kTileRows + index % kTileRows];
      }
      return sum * factor * row_scale(matrix, matrix_row) + bias_at(matrix, matrix_row);
    };
    float value = result(*share.first, tile);
    if (product.matrices.paired)
      value = activate(product.output.gating, value, result(*share.second, share.tiles + tile));
    emit(product.output, first_row + row, share.first_col + matrix_row, value);
  }
}

__global__ void __launch_bounds__(kMostWarps* kWarpLanes, 2) gemv_kernel(const __grid_constant__ GemvArgs args) {
  const Matrices& matrices = args.product.matrices;
  const int first_row = static_cast<int>(blockIdx.y);
  // Holding back the next kernel until now is what settles the routing for it.
  if (matrices.routed() && !args.routing_settled) await_earlier_kernels();
  if (!args.late || matrices.routed()) allow_next_kernel();
  const int expert = matrices.routed() ? __ldcg(matrices.routing.expert_of_row + first_row) : 0;
  const Share share = expert < 0 ? Share{} : find_share(args, expert);
  if (share.tiles == 0) return await_earlier_kernels();

  Ring ring(args, share);
  if (blockIdx.x % 16 == 0) prefetch_array(args.product.input.norm.weight, share.first->inputs * 4);
  ring.fill();
  await_earlier_kernels();
  allow_next_kernel();
  ring.prefetch(args.prefetch_bytes);
  stage_rows(args, *share.first, first_row);
  with_format(share.first->layout, [&]<class F>(F) { multiply_units<F>(args, share, ring); });
  __syncthreads();
  write_results(args, share, first_row);
}

int block_rows(const Product& product) { return product.matrices.routed() ? 1 : product.rows; }

// Gives each job blocks in proportion to its bytes, and returns the most tiles that a block then has.
int deal_blocks(GemvArgs& args, int blocks) {
  const Matrices& matrices = args.product.matrices;
  const int halves = matrices.paired ? 2 : 1;
  const auto tile_size = [&](int job) {
    return int64_t{matrices.views[job].units_per_tile()} * matrices.views[job].layout.bytes;
  };
  int64_t total = 0;
  int64_t smallest = tile_size(0);
  for (int job = 0; job < matrices.jobs(); ++job) {
    total += matrices.views[job].tiles() * tile_size(job);
    smallest = std::min(smallest, tile_size(job));
  }
  blocks = std::max(blocks, matrices.jobs());
  // Rounding may ask for a few more blocks than there are, and a second wave would double the time.
  for (int64_t block_bytes = divide_up<int64_t>(total, blocks);; block_bytes += smallest) {
    int most_tiles = 0;
    for (int job = 0; job < matrices.jobs(); ++job) {
      const int tiles = static_cast<int>(std::max<int64_t>(block_bytes / tile_size(job), 1));
      args.first_block[job + 1] = args.first_block[job] + divide_up(matrices.views[job].tiles(), tiles);
      most_tiles = std::max(most_tiles, std::min(tiles, matrices.views[job].tiles()) * halves);
    }
    const int spare = blocks - args.first_block[matrices.jobs()];
    if (spare < 0) continue;
    if (tune("GEMV_FULL", 1) && !matrices.routed()) {
      const int extra = std::min(spare, matrices.views[0].tiles() - args.first_block[1]);
      for (int job = 0; job < matrices.jobs(); ++job) args.first_block[job + 1] += extra;
    }
    return most_tiles;
  }
}

struct GemvPlan {
  GemvArgs args;
  LaunchShape shape;  // without threads if the product does not fit
};

GemvPlan plan_gemv(const GpuLimits& limits, const Product& product) {
  const Matrices& matrices = product.matrices;
  GemvArgs args{.product = product, .rows = block_rows(product)};
  int tiles = 0;
  int cols = 0;
  int unit_bytes = 0;
  for (int index = 0; index < matrices.count; ++index) {
    tiles += matrices.views[index].tiles();
    cols = std::max(cols, matrices.views[index].cols);
    unit_bytes = std::max<int>(unit_bytes, matrices.views[index].layout.bytes);
  }
  const int passes = matrices.routed() ? product.rows : 1;
  const int wave = std::max(limits.multiprocessors * tune("GEMV_WAVE", 1) / passes, 1);
  const int block_tiles = deal_blocks(args, wave * divide_up(tiles, wave * kMostBlockTiles));

  args.squares_at = args.rows * (cols + kRowPadding) * 2;
  args.sums_at = args.squares_at + kMostRows * kMostWarps * 4;
  args.rings_at = align_up(args.sums_at + (block_tiles + kMostWarps) * args.rows * kTileRows * 4, kLineBytes);
  const int budget =
      limits.hopper ? tune("GEMV_KB", limits.half_shared_bytes() / 1024) * 1024 : limits.block_shared_bytes;
  for (int warps = tune("GEMV_WARPS", kMostWarps); warps >= 4; warps /= 2) {
    const int depth = std::min((budget - args.rings_at) / warps / unit_bytes, int{kMostDepth}) / 2 * 2;
    if (depth < 2) continue;
    args.ring_bytes = depth * unit_bytes;
    args.late = tune("GEMV_LATE", 1);
    const int least =
        !limits.hopper || matrices.routed()
            ? 0
            : (tune("GEMV_ALT", 0) == 2 || (tune("GEMV_ALT", 0) == 1 && tiles * kTileRows > cols) ? 115 * 1024 : 0);
    args.prefetch_bytes = limits.hopper ? tune("GEMV_PREFETCH", 0) * 1024 / warps : 0;
    return {args,
            {dim3(args.first_block[matrices.jobs()], passes), warps * kWarpLanes,
             std::max(least, args.rings_at + warps * args.ring_bytes)}};
  }
  return {};
}

}  // namespace

bool gemv_fits(const GpuLimits& limits, const Product& product) {
  return block_rows(product) <= tune("GEMV_ROWS", kMostRows) && plan_gemv(limits, product).shape.threads != 0;
}

void multiply_gemv(Launcher& launcher, const Product& product, bool routing_settled) {
  GemvPlan plan = plan_gemv(launcher.limits(), product);
  plan.args.routing_settled = routing_settled;
  launcher.launch(gemv_kernel, plan.shape, plan.args);
}

}  // namespace nibble::cuda
