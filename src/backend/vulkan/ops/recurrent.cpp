#include "backend/vulkan/ops/recurrent.h"

#include <algorithm>

namespace nibble::vulkan {

Recurrent::Recurrent(const Device& device, const Program& program, const Storage& storage, const Place& mixer)
    : gpu_(device.gpu), storage_(storage), convolved_(mixer) {
  const PoolShape& pool = device.pool.shape;
  for (const RecurrentOp* op : program.all<RecurrentOp>()) {
    const RecurrentMath& math = op->math;
    const StateLayout layout(math);
    const RecurrentLayer layer{.filters = storage.values(op->filters),
                               .filter_bias = storage.values(op->filter_bias),
                               .log_rates = storage.values(op->log_rates),
                               .step_bias = storage.values(op->step_bias),
                               .skips = storage.values(op->skips),
                               .plane_bytes = static_cast<Address>(pool.plane_bytes()),
                               .norm = storage.norm(op->norm),
                               .delta = math.delta() ? 1 : 0,
                               .key_heads = math.key_heads,
                               .value_heads = math.value_heads,
                               .key_dim = math.key_dim,
                               .value_dim = math.value_dim,
                               .taps = math.taps,
                               .sigmoid_gate = math.sigmoid_gate ? 1 : 0,
                               .by_key_head = math.by_key_head ? 1 : 0,
                               .first_block = op->first_block,
                               .block_floats = layout.block_floats(),
                               .slot_blocks = static_cast<int>(pool.slot_bytes / program.state.block_bytes),
                               .planes = pool.planes,
                               .head_tiles = layout.head_tiles,
                               .channel_stride = layout.channel_stride,
                               .min_step = math.min_step,
                               .max_step = math.max_step};
    layers_[op] = gpu_.upload<RecurrentLayer>({&layer, 1});
  }
}

void Recurrent::run(Commands& commands, const RecurrentOp& op, const UploadedStep& step) const {
  const RecurrentMath& math = op.math;
  const StateLayout layout(math);
  const Rows& projected = storage_.buffers[op.projected];
  const Rows& gates = storage_.buffers[op.gates];
  const Rows& output = storage_.buffers[op.output];
  const RecurrentArgs args{.step = step.view,
                           .layer = layers_.at(&op),
                           .sequences = step.sequence_views,
                           .sequence_of_row = step.sequence_of_row,
                           .projected = projected.address(),
                           .gates = gates.address(),
                           .convolved = convolved_.address,
                           .target = output.address(),
                           .projected_stride = projected.stride,
                           .gates_stride = gates.stride,
                           .target_stride = output.stride};
  const int threads = gpu_.threads(128);
  commands.spend(int64_t{8} * step.rows * math.value_width() * math.key_dim);
  commands.dispatch({&shaders::convolve, threads}, {2 * math.key_heads + math.value_heads, step.rows}, args);
  commands.dispatch({&shaders::keep_history, threads}, {ceil_div(math.channels(), threads), step.sequences}, args);
  commands.dispatch({&shaders::recur, kTileColumns * std::min(gpu_.traits().subgroup, 8), {layout.key_stride}},
                    {layout.tiles, step.sequences}, args, Order::beside);
  commands.dispatch({&shaders::gate_state, threads}, {math.value_heads, step.rows}, args);
}

}  // namespace nibble::vulkan
