#include "backend/cpu/ops/sketch.h"

#include <array>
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

class SketchSource final : public MatrixSource {
 public:
  SketchSource(const Kernels& kernels, const Weights& head, std::span<float> steps)
      : kernels_(kernels), head_(head), steps_(steps) {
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
    if (end % kRowsBetweenEvictions != 0 && end != head_.rows) return;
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
  std::span<float> steps_;
};

// Single logits, by the same kernels as the whole head, and so to the same bits.
class Scorer {
 public:
  Scorer(const Kernels& kernels, const Weights& head, const float* input)
      : kernels_(kernels), head_(head), form_(kernels.input_form(head, 1, true)), input_(form_.token_bytes) {
    kernels.prepare(input, form_, input_.data(), 0, 1);
  }

  float operator()(int32_t token) const {
    Weights row = head_;
    row.data += token * (head_.slab_bytes / kSlabRows);
    row.rows = 1;
    std::array<float, kSlabRows> products;
    kernels_.multiply(row, 0, form_, input_.data(), 1, products.data());
    return products[0];
  }

 private:
  const Kernels& kernels_;
  const Weights& head_;
  InputForm form_;
  std::vector<std::byte> input_;
};

}  // namespace

void Sketch::after_reading(const Weights& head, int64_t row) const {
  if (head.data + row * (head.slab_bytes / kSlabRows) >= cold_rows.data()) MappedFile::evict(cold_rows);
}

int64_t sketch_bytes(int64_t vocab, int64_t hidden) {
  if (vocab * hidden < kMinWeights) return 0;
  return stored_bytes(sketch_encoding(vocab, round_up(hidden, kColumnMultiple))) + vocab * int64_t{sizeof(float)};
}

std::optional<Sketch> make_sketch(const Context& context, const CpuMatrix& head) {
  const Weights& weights = head.weights;
  const bool plain = weights.scales == ScaleKind::none && weights.cols == head.inputs && head.column_order.empty() &&
                     head.bias.empty() && !head.transforms.changes_input() && !head.transforms.output;
  const bool pays = context.kernels.has_integer_dots && weights.rows * weights.cols >= kMinWeights;
  if (context.precision != Precision::fast || !plain || !pays) return std::nullopt;
  Sketch sketch;
  sketch.steps.resize(weights.rows);
  const SketchSource sketched(context.kernels, weights, sketch.steps);
  const MatrixLoad load = {&sketched};
  sketch.matrix = std::move(load_matrices({&load, 1}, context.pool)[0]);
  const std::span rows(weights.data, weights.rows * (weights.slab_bytes / kSlabRows));
  sketch.cold_rows = rows.last(sketch_bytes(weights.rows, weights.cols));
  return sketch;
}

BestToken first_largest(const Kernels& kernels, std::span<const float> logits) {
  constexpr int64_t kRun = 1024;
  int64_t best_run = 0;
  float best = logits[0];
  for (int64_t run = 0; run < std::ssize(logits); run += kRun) {
    const float largest = kernels.largest(&logits[run], std::min(kRun, std::ssize(logits) - run));
    if (std::isnan(largest)) return {kNonFiniteLogits, largest};
    if (largest > best) best_run = run;
    best = std::max(best, largest);
  }
  return {static_cast<int32_t>(std::find(logits.begin() + best_run, logits.end(), best) - logits.begin()), best};
}

std::optional<BestToken> rescore(const Kernels& kernels, const CpuMatrix& head, const Sketch& sketch,
                                 const float* input, std::span<const float> estimates, float cap,
                                 int64_t most_candidates) {
  const int32_t favourite = first_largest(kernels, estimates).token;
  if (favourite == kNonFiniteLogits) return std::nullopt;
  const Scorer score(kernels, head.weights, input);
  const float bar = score(favourite);
  const float margin = kMarginInSteps * std::sqrt(kernels.sum_squares(input, head.inputs));
  const float* steps = sketch.steps.data();
  std::vector<int32_t> candidates;
  for (int32_t token = 0; token < std::ssize(estimates); ++token) {
    if (estimates[token] + margin * steps[token] >= bar) [[unlikely]] {
      candidates.push_back(token);
    }
  }
  if (candidates.empty() || std::ssize(candidates) > most_candidates) return std::nullopt;

  std::vector<float> logits(candidates.size());
  for (size_t index = 0; index < candidates.size(); ++index) {
    logits[index] = score(candidates[index]);
    sketch.after_reading(head.weights, candidates[index]);
  }
  if (cap != 0) kernels.soft_cap(logits.data(), std::ssize(logits), cap);
  const BestToken best = first_largest(kernels, logits);
  if (best.token == kNonFiniteLogits) return std::nullopt;
  return BestToken{candidates[best.token], best.logit};
}

}  // namespace nibble::cpu
