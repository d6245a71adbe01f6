#include "backend/cuda/ops/lora.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cuda/kernels/rows.h"

namespace nibble::cuda {
namespace {

// Room for every link of a step. Any that find none run as other products do.
constexpr size_t kChainedLows = 128 << 10;

}  // namespace

void Lora::reserve(const AdapterLayout& layout, const Storage& storage, const Costs& costs, int tokens, int most_rows) {
  layout_ = layout;
  for (size_t ref = 0; ref < storage.matrices.size(); ++ref) operands_[storage.matrices[ref]] = {layout.factors[ref]};
  slots_ = gpu_.allocate(layout.slots * layout.slot_bytes);
  counters_ = reinterpret_cast<uint32_t*>(gpu_.allocate_zeros(most_rows * int64_t{sizeof(uint32_t)}));
  chained_lows_ = {reinterpret_cast<uint32_t*>(gpu_.allocate(kChainedLows * sizeof(uint32_t))), kChainedLows};
  const auto [unactivated, lows] = layout.scratch();
  unactivated_.emplace(gpu_, costs.buffer_bytes(unactivated, tokens));
  lows_.emplace(gpu_, costs.buffer_bytes(lows, tokens));
}

void Lora::add_experts(const Operand& all, const MoeOp& op, MatrixRef Expert::* which) {
  std::vector<LoraFactors> table(op.experts.size());
  LoraFactors bound;
  for (size_t index = 0; index < table.size(); ++index) {
    const std::optional<Expert>& expert = op.experts[index];
    if (!expert || (*expert).*which == kAbsent) continue;
    const LoraFactors& own = table[index] = layout_.factors[(*expert).*which];
    bound = {std::max(bound.rank, own.rank), std::max(bound.inputs, own.inputs), std::max(bound.outputs, own.outputs)};
  }
  operands_[&all] = {bound, gpu_.upload<LoraFactors>(table)};
}

// The call returns only once it has finished with memory that is not pinned.
void Lora::load(int slot, std::span<const std::byte> bytes) {
  check(cudaMemcpyAsync(slots_ + slot * layout_.slot_bytes, bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                        gpu_.stream()),
        "loading an adapter");
}

void Lora::begin_step(const LoraStep& step, int rows) {
  step_ = step;
  step_rows_ = rows;
  const bool chains = step.tile_count != 0 && rows == 1 && precision_ != Precision::float32 && gpu_.limits().hopper;
  unused_lows_ = chains ? chained_lows_ : std::span<uint32_t>();
  if (!chains) return;
  check(
      cudaMemsetAsync(chained_lows_.data(), ChainedLora::kUnwritten & 0xFF, chained_lows_.size_bytes(), gpu_.stream()),
      "clearing an adapter's sums");
}

bool Lora::adapts(const Operand* operand) const {
  return step_.tile_count != 0 && operand != nullptr && operands_.at(operand).factors.rank != 0;
}

// False unless the product and its adapter became a link of the persistent kernel.
bool Lora::link(const Matmul::Task& task, std::span<const Operand* const> operands, bool paired) {
  if (unused_lows_.empty() || operands.size() > kMaxSiblings || task.routing.expert_of_row != nullptr) return false;
  ChainedLora lora{.parts = divide_up(operands[0]->view.inputs, ChainedLora::kPartCols),
                   .float32_input = task.input.rows.float32,
                   .input = task.input.rows.data,
                   .norm_weight = task.input.norm.weight,
                   .slot = step_.slot_of_row,
                   .slots = slots_,
                   .slot_bytes = layout_.slot_bytes,
                   .lows = unused_lows_.data()};
  for (const Operand* operand : operands) {
    lora.factors[lora.count++] = operands_.at(operand).factors;
    lora.rank = std::max(lora.rank, lora.factors[lora.count - 1].rank);
  }
  const bool fits = lora.rank != 0 && lora.rank <= ChainedLora::kMaxRank && lora.parts <= ChainedLora::kMaxParts &&
                    lora.items() <= std::ssize(unused_lows_) && task.input.row_map == nullptr;
  if (!fits || !matmul_.link_adapted(task, operands, paired, lora)) return false;
  unused_lows_ = unused_lows_.subspan(lora.items());
  return true;
}

LoraProduct Lora::product_of(const Matmul::Task& task) const {
  return {.input = task.input,
          .sums = task.output.rows,
          .output = task.output,
          .rows = task.rows,
          .expert_of_row = task.routing.expert_of_row,
          .choices = task.rows / step_rows_,
          .step = step_,
          .slots = slots_,
          .slot_bytes = layout_.slot_bytes};
}

void Lora::side_by_side(const Matmul::Task& task, std::span<const Operand* const> operands) {
  if (link(task, operands, false)) return;
  matmul_.side_by_side(task, operands);
  if (step_.tile_count == 0) return;
  bool settled = matmul_.has_settled_input();
  LoraProduct product = product_of(task);
  for (int first_col = 0; const Operand* const& operand : operands) {
    if (adapts(operand)) {
      product.first_col[product.count] = first_col;
      product.operands[product.count++] = operands_.at(operand);
    }
    first_col += operand->output_width;
    if (product.count == kMaxSiblings || (product.count != 0 && &operand == &operands.back())) {
      launch(product, std::exchange(settled, false));
      product.count = 0;
    }
  }
}

// The adapters' sums must come before the activation, so the product leaves that to them.
void Lora::gated(const Matmul::Task& task, const Operand* gate, const Operand& up, bool paired) {
  if (!adapts(gate) && !adapts(&up)) return matmul_.gated(task, gate, up, paired);
  if (gate == nullptr) {
    side_by_side(task, std::array{&up});
    return modulate_rows(gpu_.launcher(), {task.output.rows, task.output.rows, up.output_width, task.output.gating},
                         task.rows);
  }
  if (paired && link(task, std::array{gate, &up}, true)) return;
  LoraProduct product = product_of(task);
  product.operands = {operands_.at(gate), operands_.at(&up)};
  product.first_col = {0, first_value_column(up.output_width)};
  product.count = 2;
  product.paired = true;
  product.sums = matmul_.activations(*unactivated_, task.rows, 2 * product.first_col[1]);

  Matmul::Task apart = task;
  apart.output.rows = product.sums;
  if (!product.routed() && product.first_col[1] == up.output_width) {
    matmul_.side_by_side(apart, std::array{gate, &up});
  } else {
    matmul_.side_by_side(apart, std::array{gate});
    apart.output.rows = product.sums.from_column(product.first_col[1]);
    matmul_.side_by_side(apart, std::array{&up});
  }
  launch(product, matmul_.has_settled_input());
}

void Lora::launch(const LoraProduct& product, bool settled) {
  if (precision_ == Precision::float32) {
    std::byte* lows = lows_->take(int64_t{product.rows} * product.count * product.max_rank() * 4);
    return add_lora_plain(gpu_.launcher(), product, reinterpret_cast<float*>(lows));
  }
  const LoraPlan plan(gpu_.limits(), product);
  add_lora(gpu_.launcher(), product, plan, reinterpret_cast<float*>(lows_->take(plan.partial_bytes())), counters_,
           settled);
}

}  // namespace nibble::cuda
