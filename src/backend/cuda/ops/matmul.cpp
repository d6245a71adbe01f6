#include "backend/cuda/ops/matmul.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cuda/kernels/gemv/by_warp.h"
#include "backend/cuda/kernels/gemv/resident.h"
#include "backend/cuda/kernels/rows.h"

namespace nibble::cuda {
namespace {

bool has_transforms(const Operand& operand) { return operand.changes_input || operand.rotates_output; }

// As far as they lie together.
std::span<const std::byte> weights_of(const Matrices& matrices) {
  const std::byte* first = matrices.views[0].units;
  const std::byte* end = first;
  for (const MatrixView& view : std::span(matrices.views).first(matrices.count)) {
    // Between neighbours lie only their row scales.
    if (view.units >= end && view.units - end < (1 << 20)) end = view.unit(view.tiles(), 0);
  }
  return {first, end};
}

Product product_of(const Matmul::Task& task, std::span<const Operand* const> operands, int first_col, bool paired) {
  const Operand& operand = *operands[0];
  Product product{.matrices = {.paired = paired,
                               .mixed_layouts = operand.mixed_layouts,
                               .alike = !operand.mixed_layouts && !operand.mixed_widths,
                               .routing = task.routing},
                  .input = task.input,
                  .output = task.output,
                  .rows = task.rows};
  Matrices& matrices = product.matrices;
  for (const Operand* sibling : operands) {
    if (sibling->by_expert != nullptr) matrices.by_expert[matrices.count] = sibling->by_expert;
    matrices.views[matrices.count] = sibling->view;
    matrices.first_col[matrices.count++] = first_col;
    if (!paired) first_col += sibling->output_width;
  }
  return product;
}

enum class Kernel { plain, gemv, by_warp, gemm, gemm_8bit };

// An input is `readable` if it need not be staged.
Kernel choose_fast_kernel(const GpuLimits& limits, const Product& product, const Operand& operand, bool readable) {
  const bool routed = product.matrices.routed();
  const int tile_rows = product.matrices.routing.tile_rows;
  if (routed ? tile_rows == 0 : gemv_fits(limits, product)) return Kernel::gemv;
  if (routed ? tile_rows == kMaxGemvRows : gains_by_warp(product, readable)) return Kernel::by_warp;
  const bool may_quantize = operand.may_quantize_input && !operand.changes_input;
  return may_quantize && gains_from_quantized_input(limits, product) ? Kernel::gemm_8bit : Kernel::gemm;
}

}  // namespace

bool can_share_launch(const Operand& first, const Operand& second) {
  return !has_transforms(first) && !has_transforms(second) && first.view.layout == second.view.layout &&
         first.view.cols == second.view.cols && first.view.column_order == second.view.column_order &&
         first.may_quantize_input == second.may_quantize_input;
}

bool can_pair(const Operand& gate, const Operand& up) {
  return can_share_launch(gate, up) && gate.view.table == up.view.table;
}

Matmul::Matmul(Gpu& gpu, Precision precision, const ScratchSizes& sizes)
    : gpu_(gpu),
      precision_(precision),
      staged_(gpu, sizes.staged),
      rotation_(gpu, sizes.rotation),
      partial_sums_{reinterpret_cast<float*>(gpu.allocate(sizes.partial_sums)), sizes.partial_sums / 4,
                    reinterpret_cast<uint32_t*>(gpu.allocate_zeros(PartialSums::kCounters * sizeof(uint32_t)))} {}

Rows Matmul::activations(ScratchArea& area, int rows, int width) const {
  Rows result{.stride = row_stride(width), .float32 = precision_ == Precision::float32};
  result.data = area.take(int64_t{rows} * result.stride * result.element_bytes());
  return result;
}

Rows Matmul::rotation_rows(int rows, int width) {
  return {rotation_.take(int64_t{rows} * row_stride(width) * 4), row_stride(width), true};
}

void Matmul::side_by_side(const Task& task, std::span<const Operand* const> operands) {
  for (int first_col = 0; !operands.empty();) {
    size_t count = 1;
    while (count < std::min<size_t>(operands.size(), kMaxSiblings) &&
           can_share_launch(*operands[0], *operands[count])) {
      ++count;
    }
    launch(task, operands.first(count), first_col, false);
    for (const Operand* operand : operands.first(count)) first_col += operand->output_width;
    operands = operands.subspan(count);
  }
}

void Matmul::gated(Task task, const Operand* gate, const Operand& up, bool paired) {
  if (gate == nullptr) {
    launch(task, std::array{&up}, 0, false);
    return modulate_rows(gpu_.launcher(), {task.output.rows, task.output.rows, up.output_width, task.output.gating},
                         task.rows);
  }
  if (paired) return launch(task, std::array{gate, &up}, 0, true);
  launch(task, std::array{gate}, 0, false);
  task.output.mode = OutputMode::gate;
  launch(task, std::array{&up}, 0, false);
}

void Matmul::launch(const Task& task, std::span<const Operand* const> operands, int first_col, bool paired) {
  const Operand& operand = *operands[0];
  const Product product = product_of(task, operands, first_col, paired);
  if (!operand.rotates_output) return multiply(product, operand);

  Product unrotated = product;
  unrotated.matrices.first_col = {};
  unrotated.output = {.rows = rotation_rows(task.rows, operand.view.rows), .row_factors = task.output.row_factors};
  multiply(unrotated, operand);
  rotate_output(gpu_.launcher(), product, unrotated.output.rows);
}

void Matmul::multiply(Product product, const Operand& operand) {
  const ProductInput& input = product.input;
  const bool plain = precision_ == Precision::float32;
  const bool readable = !operand.has_column_order && !input.norm.enabled && input.rows.float32 == plain;
  const Kernel kernel = plain ? Kernel::plain : choose_fast_kernel(gpu_.limits(), product, operand, readable);
  const bool quantized = kernel == Kernel::gemm_8bit;
  forget_stale_input();
  if (quantized || operand.changes_input || !(kernel == Kernel::gemv || readable)) {
    product.input = stage(product, operand, quantized);
  }

  input_settled_ = !plain;
  switch (kernel) {
    case Kernel::plain: multiply_plain(gpu_.launcher(), product); break;
    case Kernel::gemv: launch_gemv(product); break;
    case Kernel::by_warp:
      multiply_by_warp(gpu_.launcher(), product, routing_settled_);
      last_weights_ = nullptr;  // the next gemv is too far ahead to fetch for
      routing_settled_ |= product.matrices.routed();
      break;
    case Kernel::gemm:
    case Kernel::gemm_8bit: multiply_gemm(gpu_.launcher(), product, partial_sums_); break;
  }
  last_staged_.launches = gpu_.launcher().launches();
  if (last_staged_.input == product.output.rows.data) last_staged_ = {};
}

void Matmul::route(FunctionRef<void()> launches) {
  routing_settled_ = false;
  forget_stale_input();
  launches();
  last_staged_.launches = gpu_.launcher().launches();
}

void Matmul::forget_stale_input() {
  if (last_staged_.launches != gpu_.launcher().launches()) last_staged_ = {};
}

// Two products of one input run side by side: a router costs nothing next to a shared expert. A copy or a sum
// over ranks is no launch, and must not write that input between the two.
void Matmul::launch_gemv(const Product& product) {
  Launcher& launcher = gpu_.launcher();
  const bool routed = product.matrices.routed();
  const std::byte* output = product.output.rows.at(0, product.matrices.first_col[0]);
  const bool follows = last_gemv_.launches == launcher.launches();
  const bool alongside =
      !routed && follows && last_gemv_.input == product.input.rows.data && last_gemv_.output != output;
  const bool resident = multiply_resident(launcher, product, alongside);
  if (!resident && !(follows && !alongside && extend_chain({product}))) {
    chain_ = {{product}};
    after_chain_ = alongside ? std::span<const std::byte>() : follow(product.matrices);
    multiply_gemv(launcher, product, {.routing = routing_settled_, .input = alongside}, after_chain_);
  }
  routing_settled_ |= routed;
  input_settled_ = !resident;
  if (alongside || (resident && !product.matrices.paired)) return;  // it settles nothing for the next
  last_gemv_ = {launcher.launches(), product.input.rows.data, output};
}

bool Matmul::link_adapted(const Task& task, std::span<const Operand* const> operands, bool paired,
                          const ChainedLora& lora) {
  if (!std::ranges::all_of(operands, [&](const Operand* one) { return can_share_launch(*operands[0], *one); })) {
    return false;
  }
  Launcher& launcher = gpu_.launcher();
  const ChainLink link{product_of(task, operands, 0, paired), lora};
  if (last_gemv_.launches != launcher.launches() || !extend_chain(link)) {
    launcher.release();
    chain_ = {link};
    if (!multiply_chain(launcher, chain_, partial_sums_.counters, {})) return false;
    after_chain_ = follow(link.product.matrices);
  }
  last_gemv_ = {launcher.launches()};
  last_staged_ = {};
  return true;
}

bool Matmul::extend_chain(const ChainLink& link) {
  if (!gpu_.launcher().holds()) return false;
  chain_.push_back(link);
  if (!multiply_chain(gpu_.launcher(), chain_, partial_sums_.counters, after_chain_)) return false;
  // A chain fetches its first link for itself, while attention runs.
  if (chain_.size() == 2) next_weights_[weights_before_] = weights_of(link.product.matrices);
  return true;
}

// Steps repeat their products, so the weights that came next the last time are the ones to fetch ahead.
std::span<const std::byte> Matmul::follow(const Matrices& matrices) {
  if (matrices.routed()) {
    last_weights_ = nullptr;  // experts would push out what had been fetched
    return {};
  }
  const std::span<const std::byte> weights = weights_of(matrices);
  weights_before_ = last_weights_;
  next_weights_[std::exchange(last_weights_, weights.data())] = weights;
  return next_weights_[weights.data()];
}

ProductInput Matmul::stage(Product product, const Operand& operand, bool quantized) {
  int repeats = 1;
  // Experts that all take a token as it is can share one copy of it.
  if (product.matrices.routed() && !operand.has_column_order && !operand.changes_input) {
    std::swap(repeats, product.input.repeats);
    product.rows /= repeats;
    product.matrices.by_expert = {};
  }
  Rows staged = activations(staged_, product.rows, operand.view.cols);
  const ProductInput& input = product.input;
  const bool as_it_is = !quantized && !operand.has_column_order && !operand.changes_input && input.row_map == nullptr;
  const LastStaged wanted{last_staged_.launches, as_it_is ? input.rows.data : nullptr,
                          input.norm.weight,     input.norm.enabled ? input.norm.epsilon : -1,
                          product.rows,          operand.view.inputs};
  if (std::exchange(last_staged_, wanted) == wanted && as_it_is) {
    return {.rows = staged, .repeats = repeats, .staged = true};
  }
  if (quantized) {
    staged.stride /= 2;
    auto* scales = reinterpret_cast<float*>(staged.at(product.rows, 0));
    quantize_input(gpu_.launcher(), product, staged, scales);
    return {.rows = staged, .repeats = repeats, .staged = true, .scales = scales};
  }
  const Rows work = operand.changes_input ? rotation_rows(product.rows, operand.view.inputs) : Rows{};
  stage_input(gpu_.launcher(), product, staged, work);
  return {.rows = staged, .repeats = repeats, .staged = true};
}

}  // namespace nibble::cuda
