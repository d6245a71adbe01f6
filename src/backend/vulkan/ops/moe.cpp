#include "backend/vulkan/ops/moe.h"

#include <algorithm>
#include <bit>

namespace nibble::vulkan {

Moe::Moe(Gpu& gpu, const Program& program, const Storage& storage, const Matmul& matmul, Lora& lora,
         const ScratchSizes& sizes)
    : gpu_(gpu),
      storage_(storage),
      matmul_(matmul),
      lora_(lora),
      experts_(gpu.allocate(sizes.routing, "routing")),
      weights_(gpu.allocate(sizes.routing, "routing")),
      sorted_(gpu.allocate(sizes.routing, "routing")),
      blocks_(gpu.allocate(sizes.routing, "routing")),
      hidden_(gpu.allocate(sizes.expert_hidden, "the experts' rows")),
      outputs_(gpu.allocate(sizes.expert_outputs, "the experts' results")) {
  for (const MoeOp* op : program.all<MoeOp>()) layers_.emplace(op, prepare(*op, sizes));
}

Moe::Layer Moe::prepare(const MoeOp& op, const ScratchSizes& sizes) const {
  const auto each = [&](MatrixRef Expert::* which) {
    std::vector<const GpuMatrix*> matrices(op.experts.size());
    std::ranges::transform(op.experts, matrices.begin(), [&](const std::optional<Expert>& expert) {
      return expert ? storage_.matrix((*expert).*which) : nullptr;
    });
    return matrices;
  };
  Layer layer{gated_experts(gpu_, each(&Expert::gate), each(&Expert::up)), by_expert(gpu_, each(&Expert::down)),
              op.choices()};
  const GatedSets& first = layer.first;
  int64_t choices = std::min({matmul_.most_choices(first.gates.value_or(first.ups), layer.choices),
                              matmul_.most_choices(first.ups, layer.choices), matmul_.most_choices(layer.downs, 1)});
  // These pass through the partial sums.
  if ((first.gates && !first.pairs) || first.ups.rotates_output || layer.downs.rotates_output) {
    const int widest = std::max(first.gates.value_or(first.ups).rows + first.ups.rows, layer.downs.rows);
    choices = std::min(choices, sizes.partial_sums / (widest * kWordBytes));
  }
  layer.wave_rows = static_cast<int>(std::clamp<int64_t>(choices / layer.choices, 1, kMaxWaveRows));
  return layer;
}

void Moe::add_adapters() {
  for (const auto& [op, layer] : layers_) {
    std::vector<Expert> experts;
    std::vector<MatrixRef> downs;
    for (const std::optional<Expert>& expert : op->experts) {
      downs.push_back(experts.emplace_back(expert.value_or(Expert{})).down);
    }
    lora_.add(layer.first, experts);
    lora_.add(layer.downs, downs, 1);
  }
}

void Moe::run(Commands& commands, const MoeOp& op, int rows, FunctionRef<void()> beside) const {
  const Layer& layer = layers_.at(&op);
  for (int first = 0; first < rows; first += layer.wave_rows) {
    const int count = std::min(layer.wave_rows, rows - first);
    multiply(commands, op, layer, first, count);
    if (first + count == rows) beside();
    mix(commands, op, layer, first, count);
  }
}

void Moe::multiply(Commands& commands, const MoeOp& op, const Layer& layer, int first, int rows) const {
  const RouterMath& router = op.router;
  const Rows logits = storage_.buffers[op.router_logits].from(first);
  const int route_threads = std::clamp(static_cast<int>(std::bit_ceil<unsigned>(router.experts)), 64, 256);
  commands.dispatch({&shaders::route, gpu_.threads(route_threads)}, {rows},
                    RouteArgs{.logits = logits.address(),
                              .selection_bias = storage_.values(op.selection_bias),
                              .expert_factors = storage_.values(op.expert_factors),
                              .matrices = layer.downs.table,
                              .experts = experts_.address,
                              .weights = weights_.address,
                              .logits_stride = logits.stride,
                              .count = router.experts,
                              .top_k = router.top_k,
                              .choices = layer.choices,
                              .softmax = router.score == RouterScore::softmax ? 1 : 0,
                              .renormalize = router.renormalize ? 1 : 0,
                              .groups = router.groups,
                              .top_groups = router.top_groups,
                              .cap = router.logit_cap,
                              .scale = router.scale});

  const int choices = rows * layer.choices;
  const int experts = layer.downs.entries;
  Routing routing{experts_.address, sorted_.address, blocks_.address, 0, matmul_.block_rows(choices, experts)};
  if (routing.block_rows != 0) {
    routing.max_blocks = choices / routing.block_rows + experts;
    commands.dispatch({&shaders::group, gpu_.threads(1024)}, {},
                      GroupArgs{routing.experts, routing.sorted, routing.blocks, choices, experts, routing.block_rows,
                                routing.max_blocks});
  }
  const Rows hidden{hidden_, row_stride(layer.first.ups.width)};
  const Rows results{outputs_, row_stride(op.width)};
  lora_.gate(commands, layer.first,
             {.input = storage_.buffers[op.input].from(first),
              .norm = storage_.norm(op.norm),
              .output = hidden,
              .rows = choices,
              .activation = static_cast<int>(op.activation),
              .routing = &routing,
              .divisor = layer.choices,
              .factors = router.weighs_input ? weights_.address : 0},
             first, layer.choices);
  lora_.project(commands, {&layer.downs, 1}, {.input = hidden, .output = results, .rows = choices, .routing = &routing},
                first, layer.choices);
}

void Moe::mix(Commands& commands, const MoeOp& op, const Layer& layer, int first, int rows) const {
  const RouterMath& router = op.router;
  const Rows logits = storage_.buffers[op.router_logits].from(first);
  const Rows results{outputs_, row_stride(op.width)};
  const Rows output = storage_.buffers[op.output].from(first);
  const Rows shared = op.shared == kAbsent ? Rows{} : storage_.buffers[op.shared].from(first);
  const int threads = gpu_.threads(128);
  commands.dispatch({&shaders::mix, threads}, {ceil_div(op.width, threads), rows},
                    MixArgs{.results = results.address(),
                            .experts = experts_.address,
                            .weights = router.weighs_input ? 0 : weights_.address,
                            .shared_results = shared.address(),
                            .shared_logits = logits.from(0, router.experts).address(),
                            .target = output.address(),
                            .results_stride = results.stride,
                            .shared_stride = shared.stride,
                            .logits_stride = logits.stride,
                            .target_stride = output.stride,
                            .width = op.width,
                            .choices = layer.choices,
                            .accumulate = op.accumulate ? 1 : 0});
}

}  // namespace nibble::vulkan
