#include "backend/cuda/kernels/gemm/gemm.h"

#include <algorithm>

#include "backend/cuda/kernels/gemm/formats.h"

namespace nibble::cuda {
namespace {

constexpr int kBandTiles = 16;
constexpr int kMaxSplits = 16;
constexpr int kLeastSharedUnits = 8;  // a shorter item is done sooner than it is handed on
constexpr int64_t kManySums = 512 << 10;
constexpr int64_t kSmallWeightBytes = 5 << 20;

int count_strips(GemmArgs& args) {
  const Matrices& matrices = args.product.matrices;
  const int strip_tiles = matrices.paired ? kGemmItemTiles / 2 : kGemmItemTiles;
  for (int job = 0; job < matrices.jobs(); ++job) {
    args.first_strip[job + 1] = args.first_strip[job] + divide_up(matrices.views[job].tiles(), strip_tiles);
  }
  return args.first_strip[matrices.jobs()];
}

bool uses_wgmma(const GpuLimits& limits, const Matrices& matrices) {
  return limits.hopper && !matrices.mixed_layouts && is_common(matrices.views[0].layout);
}

StageContents stage_contents(const Matrices& matrices, bool quantized_input) {
  const UnitLayout& layout = matrices.views[0].layout;
  const int cols = matrices.mixed_layouts ? kColumnMultiple : unit_cols(layout.codes);
  return {cols * (quantized_input ? 1 : 2), layout.bytes};
}

// The columns of the output that a product's sums take, with a pair's values after its gates.
int sum_cols(const Matrices& matrices) {
  if (matrices.paired) return 2 * row_stride(matrices.views[0].rows);
  const int last = matrices.count - 1;
  return matrices.first_col[last] + matrices.views[last].rows - matrices.first_col[0];
}

// For a product without routing.
int choose_tile_rows(const Product& product, const GpuLimits& limits, int strips) {
  const Matrices& matrices = product.matrices;
  const MatrixView& matrix = matrices.views[0];
  const auto tiles = [&](int tile_rows) { return divide_up(product.rows, tile_rows); };
  int tile_rows = gemm_tile_rows(limits, matrices, product.rows);
  if (tile_rows < 128 || product.input.scales != nullptr) return tile_rows;
  // A small product is mostly its start and the writing of its sums, and lower tiles share those among more blocks.
  if (int64_t{strips} * kGemmItemTiles * matrix.units_per_tile() * matrix.layout.bytes <= kSmallWeightBytes) {
    while (tile_rows > 32 && 8 * strips * tiles(tile_rows) <= limits.multiprocessors) tile_rows /= 2;
  }
  // A tile that is mostly padding takes as long as a full one, which counts in a short prompt or an image's tokens.
  // Each row of a lower tile takes longer, so more of them do not pay.
  return tile_rows == 128 && has_96_row_tiles(matrix.layout.codes) && tiles(96) == tiles(128) ? 96 : tile_rows;
}

// Splitting the columns keeps more multiprocessors busy, at the price of a second kernel that adds the parts. Times
// are rough, in nanoseconds.
int choose_splits(const Product& product, const GpuLimits& limits, int items, int tile_rows, int64_t capacity) {
  const MatrixView& matrix = product.matrices.views[0];
  const double unit_time = std::max(0.45 * matrix.layout.bytes, (product.input.scales != nullptr ? 0.04 : 0.075) *
                                                                    tile_rows * unit_cols(matrix.layout.codes));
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

// 0 if whole items do as well. Times are in units.
int choose_teams(const Product& product, const GpuLimits& limits, int strips, int tile_rows, int64_t capacity) {
  const int handing_time = product.input.scales != nullptr ? 12 : 6;
  const int row_tiles = divide_up(product.rows, tile_rows);
  const int units = product.matrices.views[0].units_per_tile();
  const int teams = limits.multiprocessors / row_tiles;
  const int64_t floats = int64_t{limits.multiprocessors} * tile_rows * kGemmItemTiles * kTileRows;
  if (tile_rows < 64 || teams < 2 || 2 * row_tiles > 3 * kBandTiles || strips <= teams || floats > capacity) return 0;
  const int whole_time = divide_up(strips * row_tiles, limits.multiprocessors) * units;
  return divide_up(strips * units, teams) + handing_time < whole_time * 0.97 ? teams : 0;
}

// Redirects the product to the partial sums, and returns how to finish it from there.
SplitSums divert_to_splits(GemmArgs& args, float* partial_sums) {
  Matrices& matrices = args.product.matrices;
  const int cols = sum_cols(matrices);
  // Writing many partial sums takes a good part of the time. In bf16 they err about as a result that is stored so.
  const ProductOutput& output = args.product.output;
  const bool many = int64_t{args.splits} * args.product.rows * cols > kManySums;
  const bool narrow = many && (!output.rows.float32 || output.mode == OutputMode::accumulate);
  SplitSums split{.sums = {reinterpret_cast<std::byte*>(partial_sums), row_stride(cols), !narrow},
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

int gemm_tile_rows(const GpuLimits& limits, const Matrices& matrices, int rows) {
  const bool wgmma = uses_wgmma(limits, matrices);
  const bool all_bf16 = !matrices.mixed_layouts && matrices.views[0].layout.codes == CodeKind::bf16;
  return fit_tile_rows(wgmma, stage_contents(matrices, false), std::min(rows, wgmma || all_bf16 ? 128 : 64),
                       limits.block_shared_bytes);
}

bool gains_from_quantized_input(const GpuLimits& limits, const Product& product) {
  const Matrices& matrices = product.matrices;
  const UnitLayout& layout = matrices.views[0].layout;
  // Integer sums would cost too much to scale for each group.
  const bool suits = layout.codes == CodeKind::fp8
                         ? layout.groups == 1 && limits.fp8
                         : layout.codes == CodeKind::int8 && layout.scales == ScaleKind::none && !layout.has_zeros;
  // Up to 64 rows the weights take longer to read than to multiply, and a small product is over before its input could
  // be quantized.
  constexpr int64_t kMinWork = int64_t{1} << 29;
  const int64_t work = int64_t{product.rows} * matrices.views[0].rows * matrices.views[0].inputs;
  const int highest_tile = uses_wgmma(limits, matrices) ? 128 : 64;
  return suits && !matrices.mixed_layouts && product.rows > 64 && work >= kMinWork &&
         (matrices.routed() ? matrices.routing.tile_rows : gemm_tile_rows(limits, matrices, product.rows)) ==
             highest_tile;
}

void multiply_gemm(Launcher& launcher, const Product& product, const PartialSums& partial_sums) {
  const GpuLimits& limits = launcher.limits();
  const auto& [matrices, input, output, rows] = product;
  const bool routed = matrices.routed();
  const bool wgmma = uses_wgmma(limits, matrices);
  GemmArgs args{.product = product, .handed = partial_sums};
  int strips = count_strips(args);
  const int tile_rows = routed ? std::max(matrices.routing.tile_rows, 16) : choose_tile_rows(product, limits, strips);
  const int row_tiles = routed ? matrices.routing.most_tiles : divide_up(rows, tile_rows);
  args.weights_read_once = routed ? tile_rows < 64 : row_tiles == 1;
  args.input_by_map = wgmma && !routed && input.row_map == nullptr;
  if (args.input_by_map) {
    args.input_map =
        map_panels({input.rows.data, input_width(input, matrices.views[0]), rows, input.rows.stride}, tile_rows);
  }
  const StageContents contents = stage_contents(matrices, input.scales != nullptr);
  args.ring = GemmRing(wgmma, contents, tile_rows, limits.half_shared_bytes());
  const int resident = wgmma && args.ring.stages >= 3 ? wgmma_resident_blocks(tile_rows) : 1;
  if (resident == 1) args.ring = GemmRing(wgmma, contents, tile_rows, limits.block_shared_bytes);
  if (!routed) {
    args.teams = choose_teams(product, limits, strips, tile_rows, partial_sums.capacity);
    if (args.teams == 0) {
      args.splits = choose_splits(product, limits, strips * row_tiles, tile_rows, partial_sums.capacity);
    }
  }
  SplitSums split;
  if (args.splits > 1) {
    split = divert_to_splits(args, partial_sums.data);
    strips = count_strips(args);  // a pair is now two jobs
  }

  const int items = strips * row_tiles * args.splits;
  const int blocks = args.teams != 0 ? args.teams * row_tiles : std::min(items, limits.multiprocessors * resident);
  if (routed && matrices.alike && tile_rows <= 32 && matrices.views[0].units_per_tile() >= kLeastSharedUnits) {
    args.teams = blocks;
  }
  // A team's tiles are one band.
  args.band_tiles = args.teams != 0 && !routed ? row_tiles : kBandTiles;
  const auto launch = input.scales != nullptr ? launch_gemm_8bit : wgmma ? launch_gemm_wgmma : launch_gemm_mma;
  launch(launcher, args, tile_rows, spread_out(limits, {dim3(blocks), kGemmThreads, args.ring.bytes()}));
  if (args.splits > 1) add_splits(launcher, split);
}

}  // namespace nibble::cuda
