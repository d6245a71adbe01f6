#include "backend/cuda/ops/moe.h"

#include <algorithm>
#include <array>
#include <vector>

namespace nibble::cuda {
namespace {

// Widens `all` to cover one more expert's matrix.
void include(Operand& all, const Operand& one) {
  MatrixView& bound = all.view;
  all.mixed_layouts |= bound.rows != 0 && bound.layout != one.view.layout;
  if (one.view.layout.bytes > bound.layout.bytes) bound.layout = one.view.layout;
  bound.rows = std::max(bound.rows, one.view.rows);
  bound.inputs = std::max(bound.inputs, one.view.inputs);
  bound.cols = std::max(bound.cols, one.view.cols);
  all.has_column_order |= one.has_column_order;
  all.changes_input |= one.changes_input;
  all.rotates_output |= one.rotates_output;
  all.output_width = std::max(all.output_width, one.output_width);
}

}  // namespace

std::unique_ptr<GpuExpertSet> make_expert_set(Gpu& gpu, std::span<const Expert> experts) {
  auto set = std::make_unique<GpuExpertSet>();
  const std::array operands = {&set->gate, &set->up, &set->down};
  std::vector<MatrixView> views(operands.size() * experts.size());
  for (size_t index = 0; index < experts.size(); ++index) {
    const std::array matrices = {experts[index].gate, experts[index].up, experts[index].down};
    if (matrices[0] == nullptr) {
      set->some_absent = true;
      continue;
    }
    set->pairs &= can_pair(on_gpu(matrices[0]), on_gpu(matrices[1]));
    for (size_t role = 0; role < operands.size(); ++role) {
      include(*operands[role], on_gpu(matrices[role]));
      views[role * experts.size() + index] = on_gpu(matrices[role]).view;
    }
  }
  const MatrixView* uploaded = gpu.upload<MatrixView>(views);
  for (size_t role = 0; role < operands.size(); ++role) operands[role]->by_expert = uploaded + role * experts.size();
  return set;
}

Moe::Moe(Gpu& gpu, Precision precision, Matmul& matmul, const ScratchSizes& sizes)
    : gpu_(gpu),
      precision_(precision),
      matmul_(matmul),
      routing_(gpu, sizes.routing),
      hidden_(gpu, sizes.expert_hidden),
      outputs_(gpu, sizes.expert_outputs) {}

// 0 if so few rows would share an expert that they are better taken one by one.
int Moe::choose_tile_rows(const GpuExpertSet& set, const RouterMath& router, int tokens) const {
  if (precision_ == Precision::float32) return 0;
  bool narrow = true;
  bool wgmma = true;
  for (const Operand* operand : {&set.gate, &set.up, &set.down}) {
    narrow &= operand->view.cols <= kMaxRoutedGemvCols;
    wgmma &= uses_wgmma(gpu_.limits(), {.views = {operand->view}, .mixed_layouts = operand->mixed_layouts});
  }
  const int rows = tokens * router.top_k;
  if (narrow && (tokens <= 2 || 4 * rows <= router.experts)) return 0;
  // Routing is uneven, and a second tile costs more than spare rows in the first.
  return gemm_tile_rows(wgmma, std::min(tokens, divide_up(3 * rows, 2 * router.experts)));
}

void Moe::run(const ExpertsOp& op, const int32_t* tokens, int token_count) {
  const auto& set = *static_cast<const GpuExpertSet*>(op.experts);
  const RouterMath& router = op.router;
  const int rows = token_count * router.top_k;
  const int64_t count = rows;
  auto* words = reinterpret_cast<int32_t*>(routing_.take((6 * count + 1) * 4));
  auto* weights = reinterpret_cast<float*>(words + count);
  Routing routing{.expert_of_row = words};
  matmul_.unsettle_routing();
  choose_experts(gpu_.launcher(), {.router = router,
                                   .logits = rows_of(op.router_logits),
                                   .selection_bias = values_of(op.selection_bias),
                                   .expert_factors = values_of(op.expert_factors),
                                   .matrices = set.gate.by_expert,
                                   .some_absent = set.some_absent,
                                   .tokens = tokens,
                                   .token_count = token_count,
                                   .expert_of_row = routing.expert_of_row,
                                   .weight_of_row = weights});

  // A rank with no experts does not know their width, and the output's serves as well.
  const bool any_present = set.down.view.rows != 0;
  const int width = any_present ? set.down.output_width : rows_of(op.output).stride;
  const Rows outputs = matmul_.activations(outputs_, rows, width);
  if (any_present) {
    routing.tile_rows = choose_tile_rows(set, router, token_count);
    if (routing.tile_rows != 0) {
      routing.sorted_rows = words + 2 * count;
      routing.tiles = reinterpret_cast<RowTile*>(words + 3 * count);
      routing.tile_count = words + 6 * count;
      routing.most_tiles = std::min(rows, rows / routing.tile_rows + router.experts);
      group_rows(gpu_.launcher(), routing, rows, router.experts);
    }
    const Rows hidden = matmul_.activations(hidden_, rows, set.gate.output_width);
    const ProductInput input{.rows = rows_of(op.input), .norm = view_of(op.norm), .repeats = router.top_k};
    const ProductOutput gated{
        .rows = hidden, .gating = gating_of(op.activation), .row_factors = router.weighs_input ? weights : nullptr};
    matmul_.gated({input, gated, rows, routing}, set.gate, set.up, set.pairs);
    if (router.top_k == 1 && router.weighs_input && op.accumulate) {
      // A token's only row needs no weight and no sum.
      const ProductOutput output{rows_of(op.output), OutputMode::accumulate};
      return matmul_.side_by_side({{hidden}, output, rows, routing}, std::array{&set.down});
    }
    matmul_.side_by_side({{hidden}, {outputs}, rows, routing}, std::array{&set.down});
  }
  sum_experts(gpu_.launcher(),
              {.expert_outputs = outputs,
               .expert_of_row = routing.expert_of_row,
               .weight_of_row = router.weighs_input ? nullptr : weights,
               .top_k = router.top_k,
               .width = width,
               .output = rows_of(op.output),
               .accumulate = op.accumulate},
              token_count);
}

}  // namespace nibble::cuda
