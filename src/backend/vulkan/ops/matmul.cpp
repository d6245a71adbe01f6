#include "backend/vulkan/ops/matmul.h"

#include <algorithm>
#include <bit>

#include "backend/vulkan/matrix_loader.h"

namespace nibble::vulkan {
namespace {

constexpr int kMaxGemvRows = 4;
constexpr int kGemvLaneRows = 4;
constexpr int kMaxSplits = 16;
constexpr int kMinSplitCols = 256;
// What keeps one of a GPU's units busy.
constexpr int64_t kGemvThreads = 1024;
constexpr int kSmallBlocks = 6;
constexpr int kLargeBlocks = 2;
// Reading and decoding a weight takes about as long as so many multiply-adds.
constexpr int kWeightWork = 8;

}  // namespace

// The constants of gemm.comp.
struct Matmul::Tiling {
  int tokens = 0;
  int rows = 0;
  int depth = 0;
  int part_tokens = 0;
  int part_rows = 0;

  int threads(const DeviceTraits& traits) const {
    return std::max(tokens / part_tokens * (rows / part_rows) * (traits.matrices ? traits.subgroup : 1), rows);
  }

  bool fits(const DeviceTraits& traits) const {
    const int operands = (tokens + rows) * (depth / 8 + 1);
    const int results = tokens / part_tokens * (traits.matrices ? traits.matrices->m : 1) * (rows / 4 + 1);
    const int shared_bytes = std::max(operands, results) * kPieceBytes + 8 * tokens + 256;
    return threads(traits) <= traits.max_threads && shared_bytes <= traits.shared_bytes;
  }
};

Matmul::Matmul(Gpu& gpu, Precision precision, const ScratchSizes& sizes)
    : gpu_(gpu),
      fast_(precision == Precision::fast),
      sizes_(sizes),
      staged_(gpu.allocate(sizes.staged, "the inputs of products")),
      row_scales_(gpu.allocate(sizes.staged / (2 * kColumnMultiple) * kWordBytes, "the inputs of products")),
      partial_sums_(gpu.allocate(sizes.partial_sums, "partial sums")) {}

bool Matmul::uses_gemm(const Product& product) const {
  return product.routing != nullptr ? product.routing->max_blocks != 0 : fast_ && product.rows > kMaxGemvRows;
}

bool Matmul::is_direct(const MatrixSet& set, int rows) const {
  return rows <= kMaxGemvRows && set.reads_in_place && !set.rotates_output;
}

// The largest that the rows half fill and the device can hold.
Matmul::Tiling Matmul::choose_tiling(int rows) const {
  // Narrow subgroups have too few registers for large parts.
  const int tall = traits_.subgroup >= 32 ? 64 : 32;
  const std::vector<Tiling> cooperative = {{128, 128, 64, tall, tall}, {128, 128, 32, tall, tall},
                                           {64, 128, 64, tall, 32},    {32, 128, 64, 32, 32},
                                           {16, 128, 64, 16, 32},      {16, 64, 64, 16, 32}};
  const std::vector<Tiling> plain = {{128, 64, 32, 8, 4}, {64, 64, 32, 8, 4}, {16, 64, 64, 2, 4}};
  // Software takes minutes to compile a large part, and gains nothing from one.
  const std::vector<Tiling> software = {traits_.matrices ? Tiling{32, 32, 32, 16, 8} : Tiling{64, 32, 32, 4, 4}};
  const std::vector<Tiling>& all = traits_.software() ? software : traits_.matrices ? cooperative : plain;
  return *std::find_if(all.begin(), all.end() - 1, [&](const Tiling& tiling) {
    return (tiling.tokens < 2 * rows || tiling.tokens == all.back().tokens) && tiling.fits(traits_);
  });
}

int Matmul::block_rows(int choices, int experts) const {
  if (!fast_ || choices <= std::max(experts, 2 * kMaxGemvRows)) return 0;
  return choose_tiling(static_cast<int>(ceil_div(choices, experts))).tokens;
}

int Matmul::most_choices(const MatrixSet& set, int divisor) const {
  const int64_t row_bytes = std::max(set.max_cols, 1) * (fast_ ? 2 : kWordBytes);
  const int64_t staged = sizes_.staged / row_bytes * (set.shares_input ? divisor : 1);
  // The GEMV stages floats, but takes few rows on the fast path.
  return static_cast<int>(std::min<int64_t>(set.reads_in_place || !fast_ ? staged : staged / 2, kMaxWorkgroups));
}

int Matmul::wave_rows(const MatrixSet& set, const Product& product) const {
  const int64_t row_bytes = int64_t{set.max_cols} * (set.shares_input ? 1 : set.entries) * (uses_gemm(product) ? 2 : 4);
  // Without matrix units, a whole wave of a large matrix could alone be too long for a submission.
  const int64_t weights = set.tiles * kTileRows * set.max_cols * (set.paired ? 2 : 1);
  const int64_t quick = fast_ && traits_.matrices ? kMaxWaveRows : round_up(kMaxSubmittedWork / weights + 1, 128);
  return static_cast<int>(std::min<int64_t>({sizes_.staged / row_bytes, quick, kMaxWaveRows}));
}

void Matmul::project(Commands& commands, std::span<const MatrixSet> sets, const Product& product) const {
  Product part = product;
  for (const MatrixSet& set : sets) {
    run_in_waves(commands, set, nullptr, part);
    part.output = part.output.from(0, set.width);
    part.order = Order::after;
  }
}

void Matmul::gate(Commands& commands, const GatedSets& sets, const Product& product) const {
  if (sets.pairs || !sets.gates) return run_in_waves(commands, sets.pairs ? *sets.pairs : sets.ups, nullptr, product);
  run_in_waves(commands, *sets.gates, &sets.ups, product);
}

// The choices of experts come in waves already, but may need smaller ones on their way through the partial sums.
void Matmul::run_in_waves(Commands& commands, const MatrixSet& set, const MatrixSet* ups,
                          const Product& product) const {
  if (set.kinds.empty()) return;
  const bool apart = ups != nullptr || set.rotates_output;
  int most = product.rows;
  if (product.routing == nullptr) {
    most = std::min(wave_rows(set, product), wave_rows(ups == nullptr ? set : *ups, product));
    const int64_t row_bytes = (set.rows + (ups == nullptr ? 0 : ups->rows)) * kWordBytes;
    if (apart) most = static_cast<int>(std::min<int64_t>(most, sizes_.partial_sums / row_bytes));
  }
  for (int first = 0; first < product.rows; first += most) {
    Product wave = product;
    wave.rows = std::min(most, product.rows - first);
    wave.output = product.output.from(first);
    if (product.row_map != 0) wave.row_map += first * kWordBytes;
    if (product.row_map == 0) wave.input = product.input.from(first);
    if (apart) {
      multiply_apart(commands, set, ups, wave);
    } else {
      multiply(commands, set, wave, true);
    }
  }
}

void Matmul::multiply_apart(Commands& commands, const MatrixSet& set, const MatrixSet* ups,
                            const Product& product) const {
  Product part = product;
  part.output = {partial_sums_, set.rows + (ups == nullptr ? 0 : ups->rows)};
  part.accumulate = false;
  part.activation = kNoActivation;
  part.order = Order::after;
  CombineArgs args{.gates = part.output.address(),
                   .gate_matrices = set.table,
                   .experts = product.routing == nullptr ? 0 : product.routing->experts,
                   .gate_stride = part.output.stride,
                   .up_stride = part.output.stride,
                   .width = set.width,
                   .splits = 1};
  multiply(commands, set, part, false);
  if (ups != nullptr) {
    part.output = part.output.from(0, set.rows);
    multiply(commands, *ups, part, false);
    args.ups = part.output.address();
    args.up_matrices = ups->table;
  }
  combine(commands, product, args);
}

void Matmul::combine(Commands& commands, const Product& product, CombineArgs args) const {
  args.target = product.output.address();
  args.target_stride = product.output.stride;
  args.rows = product.rows;
  args.activation = product.activation;
  args.accumulate = product.accumulate ? 1 : 0;
  const int threads = gpu_.threads(128);
  commands.dispatch({&shaders::combine, threads}, {ceil_div(args.width, threads), product.rows}, args);
}

void Matmul::multiply(Commands& commands, const MatrixSet& set, const Product& product, bool may_split) const {
  ProductArgs args{.matrices = set.table,
                   .target = product.output.address(),
                   .factors = product.factors,
                   .target_stride = product.output.stride,
                   .rows = product.rows,
                   .divisor = product.divisor,
                   .paired = set.paired ? 1 : 0,
                   .activation = product.activation,
                   .accumulate = product.accumulate ? 1 : 0,
                   .splits = 1};
  if (uses_gemm(product) || !set.reads_in_place) {
    stage(commands, set, product, args);
  } else {
    args.source = product.input.address();
    args.source_stride = product.input.stride;
    args.row_map = product.row_map;
    args.staged_rows = kAbsent;
    args.norm_weight = product.norm.weight;
    args.normalizes = product.norm.enabled;
    args.epsilon = product.norm.epsilon;
  }
  if (uses_gemm(product)) return run_gemm(commands, set, product, args, may_split);
  run_gemv(commands, set, product, args);
}

// Once for all the matrices if they agree, and otherwise for each head or for each choice of an expert.
void Matmul::stage(Commands& commands, const MatrixSet& set, const Product& product, ProductArgs& args) const {
  const bool by_choice = product.routing != nullptr && !set.shares_input;
  const bool by_entry = product.routing == nullptr && !set.shares_input;
  const StageArgs staging{.matrices = set.shares_input ? set.first_present : set.table,
                          .source = product.input.address(),
                          .target = staged_.address,
                          .norm_weight = product.norm.weight,
                          .row_map = product.row_map,
                          .row_scales = uses_gemm(product) ? row_scales_.address : 0,
                          .experts = by_choice ? product.routing->experts : 0,
                          .source_stride = product.input.stride,
                          .target_stride = set.max_cols,
                          .rows = by_choice ? product.rows : product.rows / product.divisor,
                          .divisor = by_choice ? product.divisor : 1,
                          .table_step = set.paired ? 2 : 1,
                          .normalizes = product.norm.enabled,
                          .epsilon = product.norm.epsilon};
  // Few rows leave most of the GPU idle, so each takes many threads.
  const int threads = set.max_cols <= 512 ? 64 : !fast_ || staging.rows > traits_.units ? 256 : 1024;
  commands.dispatch({&shaders::stage, gpu_.threads(threads)}, {staging.rows, by_entry ? set.entries : 1}, staging);
  args.source = staging.target;
  args.source_stride = staging.target_stride;
  args.row_scales = staging.row_scales;
  args.staged_rows = by_entry ? staging.rows : 0;
  if (by_choice) args.divisor = 1;
}

void Matmul::run_gemv(Commands& commands, const MatrixSet& set, const Product& product, ProductArgs args) const {
  const bool routed = product.routing != nullptr;
  const int tokens = routed || product.rows == 1 ? 1 : product.rows == 2 && fast_ ? 2 : kMaxGemvRows;
  if (routed) args.experts = product.routing->experts;
  const int64_t batches = ceil_div(product.rows, tokens);
  const int64_t tiles = (routed ? ceil_div(set.max_rows, kTileRows) : set.tiles) * batches;
  const int sides = set.paired ? 2 : 1;
  commands.spend(tiles * kTileRows * sides * set.max_cols * (kWeightWork + tokens));
  // Half tiles spread a small matrix more evenly over the units. The plain path must not depend on the batch.
  const bool halves = fast_ && (2 * tiles <= traits_.units || ceil_div(tiles, traits_.units) == 2);
  const int lanes = std::min(halves ? 4 : 8, traits_.subgroup);
  const int rows = lanes * kGemvLaneRows;
  Order order = args.staged_rows == kAbsent ? product.order : Order::after;
  for (const int packed : set.kinds) {
    const MatrixKind kind = MatrixKind::of(args.kind = packed);
    const bool int4 = kind.codes == static_cast<int>(CodeKind::int4);
    const bool dots = fast_ && traits_.dot_products && int4 && kind.piece_groups == 1;
    // As many threads as the GPU runs at once, if each has something to load.
    const int64_t useful = int64_t{lanes} * sides * set.max_cols / kind.piece_cols();
    const auto wanted =
        static_cast<uint64_t>(std::min(useful, traits_.units * kGemvThreads * rows / kTileRows / tiles));
    const int threads = std::min(std::max(fast_ ? static_cast<int>(std::bit_floor(wanted)) : 0, 128),
                                 std::min(traits_.max_threads, std::clamp(16 * traits_.subgroup, 128, 512)));
    commands.dispatch(
        {&shaders::gemv,
         threads,
         {kind.codes, kind.has_zeros, kind.piece_groups, tokens, args.norm_weight != 0 ? 1 : 0, dots ? 1 : 0, lanes}},
        {ceil_div(set.max_rows, rows), batches, routed ? 1 : set.entries}, args, std::exchange(order, Order::beside));
  }
}

void Matmul::run_gemm(Commands& commands, const MatrixSet& set, const Product& product, ProductArgs args,
                      bool may_split) const {
  const Routing* routing = product.routing;
  const Tiling tiling = choose_tiling(routing != nullptr ? routing->block_rows : product.rows);
  const int sides = set.paired ? 2 : 1;
  Grid grid{ceil_div(product.rows, tiling.tokens), ceil_div(set.max_rows, tiling.rows / sides), set.entries};
  int64_t blocks = grid.x * ceil_div(set.tiles * kTileRows * sides, tiling.rows);
  const Rows sums{partial_sums_, set.rows * sides};
  if (routing != nullptr) {
    args.experts = routing->blocks;
    args.sorted = routing->sorted;
    grid = {routing->max_blocks, grid.y};
    blocks = grid.x * grid.y;
  } else if (may_split && set.shares_input) {
    const int64_t wanted = int64_t{traits_.units} * (tiling.tokens <= 32 ? kSmallBlocks : kLargeBlocks) / blocks;
    const int64_t room = sizes_.partial_sums / (kWordBytes * product.rows * sums.stride);
    args.splits = static_cast<int>(
        std::max<int64_t>(std::min<int64_t>({wanted, room, set.max_cols / kMinSplitCols, kMaxSplits}), 1));
  }
  if (args.splits > 1) {
    args.target = sums.address();
    args.target_stride = sums.stride;
    args.activation = kNoActivation;
    args.accumulate = 0;
    grid.z *= args.splits;
  }
  commands.spend(blocks * tiling.rows * set.max_cols *
                 (kWeightWork + tiling.tokens / (traits_.matrices ? kMatrixSpeed : 1)));
  Order order = Order::after;
  for (const int packed : set.kinds) {
    const MatrixKind kind = MatrixKind::of(args.kind = packed);
    commands.dispatch({traits_.matrices ? &shaders::cooperative_gemm : &shaders::gemm,
                       tiling.threads(traits_),
                       {kind.codes, kind.has_zeros, kind.piece_groups, tiling.tokens, tiling.rows, tiling.depth,
                        tiling.part_tokens, tiling.part_rows}},
                      grid, args, std::exchange(order, Order::beside));
  }
  if (args.splits == 1) return;
  combine(commands, product,
          {.gates = sums.address(),
           .ups = set.paired ? sums.from(0, set.rows).address() : 0,
           .gate_stride = sums.stride,
           .up_stride = sums.stride,
           .width = set.rows,
           .splits = args.splits});
}

}  // namespace nibble::vulkan
