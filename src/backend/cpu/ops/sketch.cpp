#include "backend/cpu/ops/sketch.h"

#include <numeric>

#include "base/os/mapped_file.h"

namespace nibble::cpu {
namespace {

// Smaller heads stay in the cache.
constexpr int64_t kMinWeights = 1 << 22;
constexpr int64_t kRowsBetweenEvictions = 2048;

// A weight's error is uniform within half a step, so an estimate's is sub-Gaussian, with a deviation of at most
// step * |input| / sqrt(12). The margin is seven of those: the odds against an error so large are 4e10 to one. Rounding
// the input to int8 adds a few percent to the deviation.
constexpr float kMarginInSteps = 2;

Encoding sketch_encoding(int64_t rows, int64_t cols) {
  return {CodeKind::int4, ScaleKind::f32, false, static_cast<int>(std::gcd(cols, 128)), rows, cols, cols};
}

std::span<const std::byte> bytes_of(const Weights& head) {
  return {head.data, static_cast<size_t>(head.rows * (head.slab_bytes / kSlabRows))};
}

struct Columns {
  std::vector<float> means;
  std::vector<float> spreads;
};

// From a few runs of rows. The bounds hold whatever this gives.
Columns measure_columns(const Kernels& kernels, const Weights& head, bool evicts) {
  constexpr int64_t kRuns = 16;
  const int64_t run_rows = std::min<int64_t>(64, ceil_div(head.rows, kRuns));
  std::vector<float> values(head.cols);
  std::vector<double> sums(head.cols);
  std::vector<double> squares(head.cols);
  for (int64_t run = 0; run < kRuns; ++run) {
    for (int64_t row = 0; row < run_rows; ++row) {
      kernels.widen_row(head, run * (head.rows - run_rows) / (kRuns - 1) + row, values.data());
      for (int64_t col = 0; col < head.cols; ++col) {
        sums[col] += values[col];
        squares[col] += double{values[col]} * values[col];
      }
    }
    if (evicts) MappedFile::evict(bytes_of(head));
  }
  const auto count = static_cast<double>(kRuns * run_rows);
  Columns columns;
  for (int64_t col = 0; col < head.cols; ++col) {
    const double mean = sums[col] / count;
    columns.means.push_back(static_cast<float>(mean));
    columns.spreads.push_back(static_cast<float>(std::sqrt(std::max(squares[col] / count - mean * mean, 0.0))));
  }
  // A column that is constant in those rows need not be in the others.
  const float least = kernels.sum(columns.spreads.data(), head.cols) / static_cast<float>(4 * head.cols);
  for (float& spread : columns.spreads) spread = least > 0 ? std::max(spread, least) : 1;
  return columns;
}

class SketchSource final : public MatrixSource {
 public:
  SketchSource(const Kernels& kernels, const Weights& head, const Columns& columns, std::span<float> steps, bool evicts)
      : kernels_(kernels), head_(head), means_(columns.means), steps_(steps), evicts_(evicts) {
    for (const float spread : columns.spreads) factors_.push_back(1 / spread);
    encoding_ = sketch_encoding(head.rows, head.cols);
  }

  void read(int64_t first_row, int64_t rows, const RowBlock& block) const override {
    const int64_t group = encoding_.group;
    const auto block_bytes = static_cast<int64_t>(sizeof(BlockHeader) + group);
    const InputForm form = {.type = InputType::int8, .cols = encoding_.cols, .block = encoding_.group, .largest = 7};
    std::vector<float> values(encoding_.cols);
    std::vector<std::byte> blocks(encoding_.groups() * block_bytes);
    std::byte* codes = block.codes;
    std::byte* scales = block.scales;
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      kernels_.widen_row(head_, row, values.data());
      for (size_t col = 0; col < values.size(); ++col) values[col] = (values[col] - means_[col]) * factors_[col];
      kernels_.prepare(values.data(), form, blocks.data(), 0, 1);
      for (const std::byte* from = blocks.data(); from < blocks.data() + blocks.size(); from += block_bytes) {
        steps_[row] = std::max(steps_[row], load_unaligned<float>(from));
        scales = std::copy_n(from, sizeof(float), scales);
        codes = pack_nibbles(from + sizeof(BlockHeader), group / 2, codes);
      }
    }
    // Greedy decoding needs little of the head again. Reading also maps some pages on either side.
    const int64_t row_bytes = head_.slab_bytes / kSlabRows;
    const int64_t end = first_row + rows;
    if (!evicts_ || (end % kRowsBetweenEvictions != 0 && end != head_.rows)) return;
    const int64_t start = std::max<int64_t>(0, end - 2 * kRowsBetweenEvictions);
    MappedFile::evict(std::span(head_.data + start * row_bytes, (end - start) * row_bytes));
  }

 private:
  static std::byte* pack_nibbles(const std::byte* __restrict values, int64_t pairs, std::byte* __restrict codes) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const auto both = load_unaligned<uint16_t>(values + 2 * pair);
      codes[pair] = static_cast<std::byte>(((both & 0x0F) | (both >> 4 & 0xF0)) ^ 0x88);
    }
    return codes + pairs;
  }

  const Kernels& kernels_;
  const Weights& head_;
  std::span<const float> means_;
  std::vector<float> factors_;
  std::span<float> steps_;
  bool evicts_;
};

}  // namespace

void Sketch::after_reading(const Weights& head, int64_t row) const {
  if (cold_rows.empty() || head.data + row * (head.slab_bytes / kSlabRows) < cold_rows.data()) return;
  MappedFile::evict(cold_rows);
}

int64_t sketch_bytes(int64_t vocab, int64_t hidden) {
  if (vocab * hidden < kMinWeights) return 0;
  return stored_bytes(sketch_encoding(vocab, round_up(hidden, kColumnMultiple))) + vocab * int64_t{sizeof(float)};
}

std::optional<Sketch> make_sketch(const Context& context, const CpuMatrix& head, bool evicts) {
  const Weights& weights = head.weights;
  const bool plain = weights.scales == ScaleKind::none && weights.cols == head.inputs && head.column_order.empty() &&
                     head.bias.empty() && !head.transforms.changes_input() && !head.transforms.output;
  const bool pays = context.kernels.has_integer_dots && weights.rows * weights.cols >= kMinWeights;
  if (context.precision != Precision::fast || !plain || !pays) return std::nullopt;
  Sketch sketch;
  sketch.steps.resize(weights.rows);
  const Columns columns = measure_columns(context.kernels, weights, evicts);
  sketch.mean = columns.means;
  const SketchSource sketched(context.kernels, weights, columns, sketch.steps, evicts);
  const Transforms transforms = {.input_factors = columns.spreads};
  const MatrixLoad load = {.source = &sketched, .transforms = &transforms};
  sketch.matrix = std::move(load_matrices({&load, 1}, context.pool)[0]);
  if (evicts) sketch.cold_rows = bytes_of(weights).last(sketch_bytes(weights.rows, weights.cols));
  return sketch;
}

SketchedLogits::SketchedLogits(const Kernels& kernels, const CpuMatrix& head, const Sketch& sketch, const float* input,
                               const float* estimates, float cap, int64_t most_rescored)
    : kernels_(kernels),
      head_(head.weights),
      sketch_(sketch),
      input_(input),
      estimates_(estimates),
      cap_(cap),
      allowance_(most_rescored),
      form_(kernels.input_form(head_, 1, true)),
      prepared_(form_.token_bytes) {
  kernels.prepare(input, form_, prepared_.data(), 0, 1);
}

bool SketchedLogits::bound(std::vector<float>& bounds) const {
  const std::vector<float>& spreads = sketch_.matrix->transforms.input_factors;
  float shift = 0;
  float squares = 0;
  for (int64_t col = 0; col < head_.cols; ++col) {
    const float shared = input_[col] * sketch_.mean[col];
    // The head may round its input to bf16, which a row that is close to the mean has no margin for.
    shift += shared + std::abs(shared) * 0x1p-8F;
    squares += input_[col] * spreads[col] * input_[col] * spreads[col];
  }
  const float margin = kMarginInSteps * std::sqrt(squares);
  bounds.resize(head_.rows);
  std::transform(sketch_.steps.begin(), sketch_.steps.end(), estimates_, bounds.begin(),
                 [=](float step, float estimate) { return estimate + shift + margin * step; });
  if (std::isnan(kernels_.largest(bounds.data(), head_.rows))) return false;
  if (cap_ != 0) kernels_.soft_cap(bounds.data(), head_.rows, cap_);
  return true;
}

bool SketchedLogits::rescore(std::span<const int32_t> tokens, float* logits) {
  if (tokens.empty()) return true;
  const int64_t count = std::ssize(tokens);
  allowance_ -= count;
  if (allowance_ < 0) return false;
  kernels_.multiply_picked(head_, tokens.data(), count, form_, prepared_.data(), logits);
  sketch_.after_reading(head_, std::ranges::max(tokens));
  if (cap_ != 0) kernels_.soft_cap(logits, count, cap_);
  return !std::isnan(kernels_.largest(logits, count));
}

}  // namespace nibble::cpu
