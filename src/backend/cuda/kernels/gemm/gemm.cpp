#include "backend/cuda/kernels/gemm/gemm.h"

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>

#include "backend/cuda/kernels/gemm/formats.h"
#include "base/error.h"

namespace nibble::cuda {
namespace {

constexpr int kMaxSplits = 16;

int count_strips(GemmArgs& args) {
  const Matrices& matrices = args.product.matrices;
  const int strip_tiles = matrices.paired ? kGemmItemTiles / 2 : kGemmItemTiles;
  for (int job = 0; job < matrices.jobs(); ++job) {
    args.first_strip[job + 1] = args.first_strip[job] + divide_up(matrices.views[job].tiles(), strip_tiles);
  }
  return args.first_strip[matrices.jobs()];
}

TensorMap map_panels(const Rows& rows, int row_count, int width, int tile_rows) {
  // The runtime has loaded the driver by now. Linking to it would keep the module from opening where there is none.
  static const auto kEncode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  const std::array<cuuint64_t, 2> size = {static_cast<cuuint64_t>(width), static_cast<cuuint64_t>(row_count)};
  const cuuint64_t row_bytes = cuuint64_t{2} * rows.stride;
  const std::array<cuuint32_t, 2> box = {kPanelCols, static_cast<cuuint32_t>(tile_rows)};
  const std::array<cuuint32_t, 2> steps = {1, 1};
  CUtensorMap map{};
  const CUresult result =
      kEncode == nullptr ? CUDA_ERROR_NOT_FOUND
                         : kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, rows.data, size.data(), &row_bytes,
                                   box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    fail("the NVIDIA driver could not make a tensor map (error {})", static_cast<int>(result));
  }
  return std::bit_cast<TensorMap>(map);
}

void plan_ring(GemmArgs& args, const GpuLimits& limits, int tile_rows, bool may_share) {
  const Matrices& matrices = args.product.matrices;
  const int cols = matrices.mixed_layouts ? kColumnMultiple : unit_cols(matrices.views[0].layout.codes);
  int unit_bytes = 0;
  for (int index = 0; index < matrices.count; ++index) {
    unit_bytes = std::max<int>(unit_bytes, matrices.views[index].layout.bytes);
  }
  args.weights_at = tile_rows * cols * 2;
  args.stage_bytes = align_up(args.weights_at + kGemmItemTiles * unit_bytes, kPanelAlignment);
  const auto stages_in = [&](int bytes) {
    return std::min((bytes - kGemmSpareBytes) / args.stage_bytes, kMaxGemmStages);
  };
  const bool shares = may_share && stages_in(limits.half_shared_bytes()) >= 3;
  args.stages = stages_in(shares ? limits.half_shared_bytes() : limits.block_shared_bytes);
}

// The columns of the output that a product's sums take, with a pair's values after its gates.
int sum_cols(const Matrices& matrices) {
  if (matrices.paired) return 2 * row_stride(matrices.views[0].rows);
  const int last = matrices.count - 1;
  return matrices.first_col[last] + matrices.views[last].rows - matrices.first_col[0];
}

// Splitting the columns keeps more multiprocessors busy, at the price of a second kernel that adds the parts. Times
// are rough, in nanoseconds.
int choose_splits(const Product& product, const GpuLimits& limits, int items, int tile_rows, int64_t capacity) {
  const MatrixView& matrix = product.matrices.views[0];
  const double unit_time = std::max(0.45 * matrix.layout.bytes, 0.075 * tile_rows * unit_cols(matrix.layout.codes));
  const int64_t split_floats = int64_t{product.rows} * row_stride(sum_cols(product.matrices));
  int best = 1;
  double best_time = 0;
  for (int splits = 1; splits <= std::min(kMaxSplits, matrix.units_per_tile()); ++splits) {
    if (splits > 1 && splits * split_floats > capacity) break;
    const double item_time = divide_up(matrix.units_per_tile(), splits) * unit_time + 15.0 * tile_rows;
    const double adding = splits == 1 ? 0 : 2000 + 0.002 * static_cast<double>(splits * split_floats);
    const double time = divide_up(items * splits, limits.multiprocessors) * item_time + adding;
    if (splits == 1 || time < best_time) {
      best = splits;
      best_time = time;
    }
  }
  return best;
}

// Redirects the product to the partial sums, and returns how to finish it from there.
SplitSums divert_to_splits(GemmArgs& args, float* partial_sums) {
  Matrices& matrices = args.product.matrices;
  const int cols = sum_cols(matrices);
  SplitSums split{.sums = {reinterpret_cast<std::byte*>(partial_sums), row_stride(cols), true},
                  .splits = args.splits,
                  .rows = args.product.rows,
                  .cols = matrices.paired ? matrices.views[0].rows : cols,
                  .value_col = matrices.paired ? cols / 2 : 0,
                  .output = args.product.output};
  const int first_col = matrices.first_col[0];
  split.output.rows = split.output.rows.from_column(first_col);
  for (int& col : matrices.first_col) col -= first_col;
  if (matrices.paired) matrices.first_col[1] = split.value_col;
  matrices.paired = false;
  args.product.output = {.rows = split.sums, .row_factors = args.product.output.row_factors};
  return split;
}

}  // namespace

bool uses_wgmma(const GpuLimits& limits, const Matrices& matrices) {
  return limits.hopper && !matrices.mixed_layouts && is_common(matrices.views[0].layout);
}

int gemm_tile_rows(bool wgmma, int rows) {
  if (rows <= 16) return 16;
  if (!wgmma) return 64;
  if (rows <= 32) return 32;
  return rows <= 64 ? 64 : 128;
}

void multiply_gemm(Launcher& launcher, const Product& product, const PartialSums& partial_sums) {
  const GpuLimits& limits = launcher.limits();
  const Routing& routing = product.matrices.routing;
  const bool routed = product.matrices.routed();
  const bool wgmma = uses_wgmma(limits, product.matrices);
  const int tile_rows = routed ? routing.tile_rows : gemm_tile_rows(wgmma, product.rows);
  const int most_resident = wgmma ? wgmma_resident_blocks(tile_rows) : 1;
  const int row_tiles = routed ? routing.most_tiles : divide_up(product.rows, tile_rows);
  GemmArgs args{.product = product, .weights_read_once = routed ? tile_rows < 64 : row_tiles == 1};
  args.input_by_map = wgmma && !routed && product.input.row_map == nullptr;
  if (args.input_by_map) {
    args.input_map =
        map_panels(product.input.rows, product.rows, input_width(product.input, product.matrices.views[0]), tile_rows);
  }
  plan_ring(args, limits, tile_rows, most_resident > 1);
  if (!routed) {
    args.splits = choose_splits(product, limits, count_strips(args) * row_tiles, tile_rows, partial_sums.capacity);
  }
  const SplitSums split = args.splits > 1 ? divert_to_splits(args, partial_sums.data) : SplitSums{};

  const int shared_bytes = args.stages * args.stage_bytes + kGemmSpareBytes;
  const int resident = shared_bytes <= limits.half_shared_bytes() ? most_resident : 1;
  const int blocks = std::min(count_strips(args) * row_tiles * args.splits, limits.multiprocessors * resident);
  const LaunchShape shape = spread_out(limits, {dim3(blocks), kGemmThreads, shared_bytes});
  if (wgmma) {
    launch_gemm_wgmma(launcher, args, tile_rows, shape);
  } else {
    launch_gemm_mma(launcher, args, tile_rows, shape);
  }
  if (args.splits > 1) add_splits(launcher, split);
}

}  // namespace nibble::cuda
