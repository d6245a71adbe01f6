#include "backend/cpu/ops/lora.h"

#include <tuple>
#include <utility>

namespace nibble::cpu {

static_assert(LoraFactors::kColumnMultiple % kColumnMultiple == 0);

void Lora::reserve(const AdapterLayout& layout) {
  layout_ = layout;
  slots_.resize(layout.slots);
}

void Lora::load(int slot, std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, slots_[slot].fit<std::byte>(std::ssize(bytes)));
}

// A gated product that has adapters is taken apart, as their sums must come before the activation.
void Lora::run(std::span<const AdaptedProduct> products) {
  const auto is_apart = [&](const AdaptedProduct& one) { return one.product.up != nullptr && adapts(one); };
  int64_t floats = 0;
  for (const AdaptedProduct& one : products) {
    if (is_apart(one)) floats += 2 * one.product.input.count * one.product.up->output_width();
  }
  auto* room = unactivated_.fit<float>(floats);
  std::vector<std::tuple<const Product*, const float*, const float*>> activations;
  products_.clear();
  for (const AdaptedProduct& one : products) {
    const Product& whole = one.product;
    if (!is_apart(one)) {
      products_.push_back(whole);
      if (adapts(one)) add_terms(one, whole, one.matrix);
      continue;
    }
    const auto add_part = [&](MatrixRef matrix) {
      const int64_t width = whole.up->output_width();
      add_terms(one, products_.emplace_back(Product{whole.input, context_.matrix(matrix), nullptr, {}, room, width}),
                matrix);
      return std::exchange(room, room + whole.input.count * width);
    };
    const float* ups = add_part(one.up);
    activations.emplace_back(&whole, one.matrix == kAbsent ? ups : add_part(one.matrix), ups);
  }
  matmul_.run(products_);
  if (!terms_.empty()) run_terms();
  for (const auto& activation : activations) {
    const Product& whole = *std::get<0>(activation);
    const int64_t width = whole.up->output_width();
    context_.for_each(whole.input.count, width, [&](int64_t row, int) {
      context_.kernels.activate(whole.activation, std::get<1>(activation) + row * width,
                                std::get<2>(activation) + row * width, whole.output + row * whole.stride, width);
    });
  }
}

void Lora::add_terms(const AdaptedProduct& whole, const Product& part, MatrixRef matrix) {
  for (int row = 0; row < part.input.count && layout_.adapts(matrix); ++row) {
    const int slot = slot_of_token_[whole.tokens == nullptr ? whole.first_token + row : whole.tokens[row]];
    if (slot == kAbsent) continue;
    terms_.push_back(
        {&whole.product.input, row, &layout_.factors[matrix], slots_[slot].data(), part.output + row * part.stride});
  }
}

FactorRows Lora::rows_of(const Term& term, int64_t offset, int64_t stride, int rank, int64_t width) const {
  return {term.slot + offset * layout_.element_bytes(), layout_.codes == CodeKind::bf16, stride, rank, width};
}

// A few terms are cut into parts for the threads: by rank, and then by column. That changes no sum.
void Lora::run_terms() {
  const int64_t parts = std::min(ceil_div(context_.pool.size(), std::ssize(terms_)), int64_t{16});
  const auto part_of = [&](int64_t count, int64_t unit, int64_t task) {
    const Range units = even_part(ceil_div(count, unit), parts, task % parts).times(unit);
    return Range{units.first, std::min(units.end(), count) - units.first};
  };
  const int64_t tasks = std::ssize(terms_) * parts;
  const int64_t work = terms_.front().factors->inputs * int64_t{terms_.front().factors->rank} / parts / 4;
  auto* lows = lows_.fit<float>(std::ssize(terms_) * layout_.max_rank);
  context_.for_each(tasks, work, [&](int64_t task, int thread) {
    const Term& term = terms_[task / parts];
    const LoraFactors& factors = *term.factors;
    const Range ranks = part_of(factors.rank, kShrinkRanks, task);
    if (ranks.count <= 0) return;
    const InputRows& input = *term.input;
    auto* values = row_scratch_[thread].fit<float>(factors.inputs);
    context_.normalize(input.norm,
                       input.data + (input.picks == nullptr ? term.row : input.picks[term.row]) * input.stride,
                       factors.inputs, input.factors == nullptr ? 1 : input.factors[term.row], values);
    context_.kernels.shrink(rows_of(term, factors.a_offset + ranks.first * factors.a_stride(), factors.a_stride(),
                                    static_cast<int>(ranks.count), factors.inputs),
                            values, lows + task / parts * layout_.max_rank + ranks.first);
  });
  context_.for_each(tasks, work, [&](int64_t task, int) {
    const Term& term = terms_[task / parts];
    const LoraFactors& factors = *term.factors;
    const Range cols = part_of(factors.outputs, kColumnMultiple, task);
    if (cols.count <= 0) return;
    context_.kernels.expand(
        rows_of(term, factors.b_offset() + cols.first, factors.b_stride(), factors.rank, cols.count),
        lows + task / parts * layout_.max_rank, term.results + cols.first);
  });
  terms_.clear();
}

}  // namespace nibble::cpu
