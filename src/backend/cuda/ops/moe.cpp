#include "backend/cuda/ops/moe.h"

#include <algorithm>
#include <array>
#include <vector>

#include "backend/cuda/kernels/gemv/by_warp.h"

namespace nibble::cuda {
namespace {

// Widens `all` to cover one more expert's matrix.
void include(Operand& all, const Operand& one) {
  MatrixView& bound = all.view;
  all.mixed_layouts |= bound.rows != 0 && bound.layout != one.view.layout;
  all.mixed_widths |= bound.rows != 0 && bound.cols != one.view.cols;
  all.may_quantize_input = one.may_quantize_input && (bound.rows == 0 || all.may_quantize_input);
  if (one.view.layout.bytes > bound.layout.bytes) bound.layout = one.view.layout;
  bound.rows = std::max(bound.rows, one.view.rows);
  bound.inputs = std::max(bound.inputs, one.view.inputs);
  bound.cols = std::max(bound.cols, one.view.cols);
  all.has_column_order |= one.has_column_order;
  all.changes_input |= one.changes_input;
  all.rotates_output |= one.rotates_output;
  all.output_width = std::max(all.output_width, one.output_width);
}

// `bound` has no rows before the first expert.
bool is_alike(const MatrixView& bound, const MatrixView& view) {
  if (view.column_order != nullptr || view.transforms != nullptr) return false;
  return bound.rows == 0 || (bound.rows == view.rows && bound.inputs == view.inputs && bound.layout == view.layout);
}

}  // namespace

ExpertSet::ExpertSet(Gpu& gpu, const Storage& storage, const MoeOp& op) {
  const std::array operands = {&gate, &up, &down};
  const size_t count = op.experts.size();
  std::vector<MatrixView> all(operands.size() * count);
  for (size_t index = 0; index < count; ++index) {
    const std::optional<Expert>& expert = op.experts[index];
    some_absent |= !expert;
    if (!expert) continue;
    gated = expert->gate != kAbsent;
    const std::array own = {storage.matrices[gated ? expert->gate : expert->up], storage.matrices[expert->up],
                            storage.matrices[expert->down]};
    in_host = own[1]->host != nullptr;
    pairs &= can_pair(*own[0], *own[1]);
    for (size_t role = 0; role < operands.size(); ++role) {
      alike &= is_alike(operands[role]->view, own[role]->view);
      include(*operands[role], *own[role]);
      all[role * count + index] = own[role]->view;
    }
  }
  views = gpu.upload<MatrixView>(all);
  for (size_t role = 0; role < operands.size(); ++role) operands[role]->by_expert = views + role * count;
}

Moe::Moe(Gpu& gpu, Precision precision, Matmul& matmul, Lora& lora, const ScratchSizes& sizes)
    : gpu_(gpu),
      precision_(precision),
      matmul_(matmul),
      lora_(lora),
      routing_(gpu, sizes.routing),
      hidden_(gpu, sizes.expert_hidden),
      outputs_(gpu, sizes.expert_outputs) {}

// 0 if so few rows would share an expert that they are better taken one by one.
int Moe::choose_tile_rows(const ExpertSet& set, const RouterMath& router, int tokens) const {
  if (precision_ == Precision::float32) return 0;
  const int rows = tokens * router.top_k;
  // Routing is uneven, and a second tile costs more than spare rows in the first.
  int tile_rows = std::min(tokens, divide_up(3 * rows, 2 * router.experts));
  bool by_warp = tile_rows <= kMaxGemvRows;
  bool narrow = true;
  for (const Operand* operand : {&set.gate, &set.up, &set.down}) {
    narrow &= operand->view.cols <= kMaxRoutedGemvCols;
    const Matrices matrices{.views = {operand->view}, .count = 1, .mixed_layouts = operand->mixed_layouts};
    by_warp &= suits_by_warp(matrices);
    tile_rows = gemm_tile_rows(gpu_.limits(), matrices, tile_rows);
  }
  if (narrow && (tokens <= 2 || (by_warp ? 8 : 4) * rows <= router.experts)) return 0;
  return by_warp ? kMaxGemvRows : tile_rows;
}

void Moe::run(const MoeOp& op, const ExpertSet& set, const Storage& storage, const UploadedStep& step,
              HostExperts* host) {
  const int choices = op.choices();
  const Mixture mixture{
      .choice = {.router = op.router,
                 .logits = storage.buffers[op.router_logits],
                 .selection_bias = storage.values(op.selection_bias),
                 .expert_factors = storage.values(op.expert_factors),
                 .matrices = set.gate.by_expert,
                 .some_absent = set.some_absent,
                 .live_rows = step.live_rows,
                 .token_count = step.view.rows,
                 .choices = choices},
      .up = set.up.view,
      .down = set.down.view,
      .input = {.rows = storage.buffers[op.input], .norm = storage.norm(op.norm), .repeats = choices},
      .gating = gating_of(op.activation),
      .hidden = matmul_.activations(hidden_, step.view.rows * choices, set.gate.output_width),
      .output = {storage.buffers[op.output], op.accumulate ? OutputMode::accumulate : OutputMode::store},
      .shared = op.shared == kAbsent ? Rows{} : storage.buffers[op.shared]};
  if (set.in_host) {
    route_and_mix(mixture, set, op.width,
                  [&](const ExpertChoice& choice) { host->choose(op, choice, mixture.input, mixture.output); });
    return host->finish();
  }
  const bool adapted = lora_.adapts(&set.gate) || lora_.adapts(&set.up) || lora_.adapts(&set.down);
  const bool suits_resident = precision_ == Precision::fast && !adapted && set.alike && set.gated && set.pairs;
  if (!suits_resident || !mix_resident_experts(gpu_.launcher(), mixture)) {
    route_and_mix(mixture, set, op.width, [&](const ExpertChoice& choice) { choose_experts(gpu_.launcher(), choice); });
  }
}

void Moe::route_and_mix(const Mixture& mixture, const ExpertSet& set, int width,
                        FunctionRef<void(const ExpertChoice&)> choose) {
  ExpertChoice choice = mixture.choice;
  const RouterMath& router = choice.router;
  const int rows = choice.token_count * choice.choices;
  const int64_t count = rows;
  auto* words = reinterpret_cast<int32_t*>(routing_.take((6 * count + 1) * 4));
  auto* weights = reinterpret_cast<float*>(words + count);
  Routing routing{.expert_of_row = words};
  choice.expert_of_row = routing.expert_of_row;
  choice.weight_of_row = weights;
  matmul_.route([&] { choose(choice); });

  const bool accumulate = mixture.output.mode == OutputMode::accumulate;
  const Rows outputs = matmul_.activations(outputs_, rows, width);
  if (set.down.view.rows != 0) {
    routing.tile_rows = choose_tile_rows(set, router, choice.token_count);
    if (routing.tile_rows != 0) {
      routing.sorted_rows = words + 2 * count;
      routing.tiles = reinterpret_cast<RowTile*>(words + 3 * count);
      routing.tile_count = words + 6 * count;
      routing.most_tiles = std::min(rows, rows / routing.tile_rows + choice.all_experts());
      matmul_.route([&] { group_rows(gpu_.launcher(), routing, rows, choice.all_experts()); });
    }
    const ProductOutput gated{
        .rows = mixture.hidden, .gating = mixture.gating, .row_factors = router.weighs_input ? weights : nullptr};
    lora_.gated({mixture.input, gated, rows, routing}, set.gated ? &set.gate : nullptr, set.up, set.pairs);
    if (choice.choices == 1 && router.weighs_input && accumulate && mixture.shared.data == nullptr) {
      // A token's only row needs no weight and no sum.
      return lora_.side_by_side({{mixture.hidden}, mixture.output, rows, routing}, std::array{&set.down});
    }
    lora_.side_by_side({{mixture.hidden}, {outputs}, rows, routing}, std::array{&set.down});
  }
  sum_experts(gpu_.launcher(),
              {.expert_outputs = outputs,
               .expert_of_row = routing.expert_of_row,
               .weight_of_row = router.weighs_input ? nullptr : weights,
               .top_k = choice.choices,
               .width = width,
               .output = mixture.output.rows,
               .accumulate = accumulate,
               .shared = mixture.shared,
               .shared_logits = choice.logits.from_column(router.experts)},
              choice.token_count);
}

}  // namespace nibble::cuda
