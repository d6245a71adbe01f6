#include "backend/cpu/ops/moe.h"

#include <array>
#include <numeric>

#include "backend/formulas.h"

namespace nibble::cpu {
namespace {

using PerExpert = std::array<float, kMaxExperts>;

void score_experts(const RouterMath& router, const PerExpert& logits, PerExpert& scores) {
  const int count = router.experts;
  const float largest = *std::max_element(logits.begin(), logits.begin() + count);
  float total = 0;
  for (int expert = 0; expert < count; ++expert) {
    scores[expert] = raw_expert_score(router, logits[expert], largest);
    total += scores[expert];
  }
  if (router.score != RouterScore::softmax) return;
  for (int expert = 0; expert < count; ++expert) scores[expert] /= total;
}

// By insertion, which lets the lower index win a tie and chooses distinct experts even among NaNs.
std::array<int32_t, kMaxTopK + 1> highest(const PerExpert& ranks, int count, int top_k) {
  std::array<int32_t, kMaxTopK + 1> chosen{};
  for (int expert = 0; expert < count; ++expert) {
    int place = std::min(expert, top_k);
    for (; place > 0 && ranks[expert] > ranks[chosen[place - 1]]; --place) chosen[place] = chosen[place - 1];
    chosen[place] = expert;
  }
  return chosen;
}

void keep_best_groups(const RouterMath& router, PerExpert& ranks) {
  const int size = router.group_size();
  PerExpert sorted = ranks;
  PerExpert merits;
  for (int group = 0; group < router.groups; ++group) {
    float* own = &sorted[size_t{1} * group * size];
    std::partial_sort(own, own + 2, own + size, std::greater());
    merits[group] = own[0] + own[1];
  }
  const auto order = highest(merits, router.groups, router.groups);
  for (int place = router.top_groups; place < router.groups; ++place) {
    std::fill_n(&ranks[size_t{1} * order[place] * size], size, -std::numeric_limits<float>::infinity());
  }
}

}  // namespace

int64_t Moe::scratch_bytes(const WorkShape& work, const StepLimits& limits) {
  const int64_t choices = int64_t{limits.tokens} * work.top_k;
  const int64_t inputs = choices > kMaxRows ? int64_t{limits.tokens} * work.hidden : 0;
  return (std::min<int64_t>(choices, kMaxRows) * (work.expert_width + work.hidden) + 5 * choices + inputs) *
         int64_t{sizeof(float)};
}

void Moe::run(const MoeOp& op, int rows) {
  const int top_k = op.choices();
  choices_.assign(static_cast<size_t>(rows) * top_k, {op.router.experts, 1});
  context_.for_each(rows, int64_t{16} * op.router.experts, [&](int64_t row, int) {
    route(op, context_.row(op.router_logits, row), &choices_[row * top_k]);
    if (!op.accumulate) std::fill_n(context_.row(op.output, row), op.width, 0.0F);
  });
  sort_by_expert(op);
  const auto count = static_cast<int>(rows_.size());
  const float* inputs = context_.row(op.input, 0);
  if (op.input == op.output && count > kMaxRows) {
    // One wave's results must not reach the next wave's inputs.
    const int64_t floats = rows * context_.stride(op.input);
    auto* copy = inputs_.fit<float>(floats);
    std::copy_n(inputs, floats, copy);
    inputs = copy;
  }
  for (int first = 0; first < count; first += kMaxRows) {
    run_wave(op, inputs, first, std::min(kMaxRows, count - first));
  }
  if (op.shared == kAbsent) return;
  context_.for_each(rows, op.width, [&](int64_t row, int) {
    const float weight = sigmoid(context_.row(op.router_logits, row)[op.router.experts]);
    const float* shared = context_.row(op.shared, row);
    float* output = context_.row(op.output, row);
    for (int col = 0; col < op.width; ++col) output[col] += weight * shared[col];
  });
}

void Moe::route(const MoeOp& op, const float* logits, Choice* choices) const {
  const RouterMath& router = op.router;
  PerExpert ranks{};
  PerExpert scores;
  for (int expert = 0; expert < router.experts; ++expert) ranks[expert] = capped(logits[expert], router.logit_cap);
  score_experts(router, ranks, scores);
  if (const float* bias = context_.values(op.selection_bias)) {
    for (int expert = 0; expert < router.experts; ++expert) ranks[expert] = scores[expert] + bias[expert];
  }
  if (router.groups > 1) keep_best_groups(router, ranks);
  const auto chosen = highest(ranks, router.experts, router.top_k);
  float total = 0;
  for (int place = 0; place < router.top_k; ++place) total += scores[chosen[place]];
  const float* factors = context_.values(op.expert_factors);
  for (int place = 0; place < router.top_k; ++place) {
    const int32_t expert = chosen[place];
    choices[place] = {expert, expert_weight(router, scores[expert], total, factors, expert)};
  }
}

void Moe::sort_by_expert(const MoeOp& op) {
  const auto present = [&](const Choice& choice) { return op.experts[choice.expert].has_value(); };
  starts_.assign(op.experts.size() + 1, 0);
  for (const Choice& choice : choices_) starts_[choice.expert + 1] += present(choice) ? 1 : 0;
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  experts_.resize(starts_.back());
  rows_.resize(starts_.back());
  weights_.resize(starts_.back());
  for (size_t index = 0; index < choices_.size(); ++index) {
    const Choice& choice = choices_[index];
    if (!present(choice)) continue;
    const int32_t place = starts_[choice.expert]++;
    experts_[place] = choice.expert;
    rows_[place] = static_cast<int32_t>(index / op.choices());
    weights_[place] = choice.weight;
  }
}

void Moe::run_wave(const MoeOp& op, const float* inputs, int first, int count) {
  const int64_t width = op.width;
  int64_t widest = 0;
  for (const int32_t expert : std::span(experts_).subspan(first, count)) {
    widest = std::max(widest, context_.matrix(op.experts[expert]->up)->output_width());
  }
  auto* activated = activated_.fit<float>(count * widest);
  auto* results = results_.fit<float>(count * width);
  gated_.clear();
  downs_.clear();
  for (int start = 0, end = 0; start < count; start = end) {
    while (end < count && experts_[first + end] == experts_[first + start]) ++end;
    const Expert& expert = *op.experts[experts_[first + start]];
    const InputRows input = {.data = inputs,
                             .stride = context_.stride(op.input),
                             .count = end - start,
                             .norm = op.norm,
                             .picks = &rows_[first + start],
                             .factors = op.router.weighs_input ? &weights_[first + start] : nullptr};
    float* middle = activated + start * widest;
    gated_.push_back(
        {Product::gated(input, context_.matrix(expert.gate), context_.matrix(expert.up), op.activation, middle, widest),
         expert.gate, expert.up, input.picks});
    const Product down = {.input = {middle, widest, end - start},
                          .matrix = context_.matrix(expert.down),
                          .output = results + start * width,
                          .stride = width};
    downs_.push_back({.product = down, .matrix = expert.down, .tokens = input.picks});
  }
  lora_.run(gated_);
  lora_.run(downs_);

  // Threads take columns, so each token's experts are added in ascending order whatever else is in the step.
  constexpr int64_t kColumns = 512;
  context_.for_each(ceil_div(width, kColumns), count * kColumns / 4, [&](int64_t part, int) {
    const int64_t end = std::min(width, (part + 1) * kColumns);
    for (int index = 0; index < count; ++index) {
      const float weight = op.router.weighs_input ? 1 : weights_[first + index];
      float* output = context_.row(op.output, rows_[first + index]);
      for (int64_t col = part * kColumns; col < end; ++col) output[col] += weight * results[index * width + col];
    }
  });
}

}  // namespace nibble::cpu
