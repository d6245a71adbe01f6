#include "backend/vulkan/ops/lora.h"

#include <algorithm>

namespace nibble::vulkan {
namespace {

constexpr int64_t kMaxStagedBytes = 16 << 20;

// Calls take(wave, its first row) for runs of a product that the scratch memory can hold. Experts come in such runs.
template <class Take>
void for_each_wave(const Product& product, const Take& take) {
  const int most = product.routing == nullptr ? kMaxWaveRows : product.rows;
  for (int first = 0; first < product.rows; first += most) {
    Product wave = product;
    wave.rows = std::min(most, product.rows - first);
    wave.input = product.input.from(first);
    wave.output = product.output.from(first);
    take(wave, first);
  }
}

}  // namespace

void Lora::reserve(const AdapterLayout& layout, const Costs& costs, int tokens) {
  layout_ = layout;
  std::vector<Address> addresses(layout.slots);
  for (Address& address : addresses) {
    address = slots_.emplace_back(gpu_.allocate(layout.slot_bytes, "an adapter")).address;
  }
  slot_addresses_ = gpu_.upload<Address>(addresses);
  const auto [unactivated, lows] = layout.scratch();
  unactivated_ = gpu_.allocate(costs.buffer_bytes(unactivated, std::min(tokens, kMaxWaveRows)), "adapters' rows");
  lows_ = gpu_.allocate(costs.buffer_bytes(lows, std::min(tokens, kMaxWaveRows)), "adapters' rows");
}

void Lora::add(const MatrixSet& first, std::span<const MatrixRef> matrices, int count) {
  add_table(first, matrices, count, 0);
}

void Lora::add(const GatedSets& sets, std::span<const Expert> experts) {
  std::vector<MatrixRef> matrices;
  for (const Expert& expert : experts) matrices.insert(matrices.end(), {expert.up, expert.gate});
  add_table(sets.ups, matrices, 2, first_value_column(sets.ups.width));
}

void Lora::add_table(const MatrixSet& first, std::span<const MatrixRef> matrices, int count, int pitch) {
  Table table{.count = count};
  std::vector<FactorsView> views;
  for (int first_output = 0; const MatrixRef matrix : matrices) {
    const LoraFactors own = matrix == kAbsent ? LoraFactors{} : layout_.factors[matrix];
    if (views.size() % count == 0) first_output = 0;
    views.push_back({static_cast<Address>(own.a_offset * layout_.element_bytes()),
                     static_cast<Address>(own.b_offset() * layout_.element_bytes()), own.rank, own.inputs, own.outputs,
                     static_cast<int>(own.a_stride()), static_cast<int>(own.b_stride()), first_output});
    first_output += pitch != 0 ? pitch : own.outputs;
    table.max_rank = std::max(table.max_rank, own.rank);
    table.max_inputs = std::max(table.max_inputs, own.inputs);
    table.max_outputs = std::max(table.max_outputs, own.outputs);
  }
  if (table.max_rank == 0) return;
  table.factors = gpu_.upload<FactorsView>(views);
  tables_.emplace(&first, table);
}

void Lora::load(int slot, std::span<const std::byte> bytes) {
  const int64_t most = std::min({std::ssize(bytes), kMaxStagedBytes, gpu_.traits().max_allocation});
  if (most == 0) return;
  const Allocation staging = gpu_.heaps().allocate(most, Memory::host, "loading an adapter");
  for (int64_t sent = 0; sent < std::ssize(bytes); sent += most) {
    const auto piece = bytes.subspan(sent, std::min(most, std::ssize(bytes) - sent));
    std::ranges::copy(piece, staging->host);
    Commands commands(gpu_);
    commands.copy(slots_[slot] + sent, *staging, std::ssize(piece));
    gpu_.wait(commands.submit());
  }
}

void Lora::project(Commands& commands, std::span<const MatrixSet> sets, const Product& product, int first_row,
                   int choices) const {
  matmul_.project(commands, sets, product);
  if (!adapts(sets.front())) return;
  for_each_wave(product, [&](const Product& wave, int first) {
    add_to_output(commands, tables_.at(&sets.front()), wave, first_row + first, choices);
  });
}

// The adapters' sums must come before the activation, so the product is taken apart.
void Lora::gate(Commands& commands, const GatedSets& sets, const Product& product, int first_row, int choices) const {
  if (!adapts(sets.ups)) return matmul_.gate(commands, sets, product);
  const int pitch = first_value_column(sets.ups.width);
  const Rows ups{unactivated_, 2 * pitch};
  const Rows gates = sets.gates ? ups.from(0, pitch) : ups;
  for_each_wave(product, [&](const Product& wave, int first) {
    Product apart = wave;
    apart.activation = kNoActivation;
    apart.order = Order::after;
    apart.output = gates;
    if (sets.gates) matmul_.project(commands, {&*sets.gates, 1}, apart);
    apart.output = ups;
    matmul_.project(commands, {&sets.ups, 1}, apart);
    add_to_output(commands, tables_.at(&sets.ups), apart, first_row + first, choices);
    const int threads = gpu_.threads(128);
    commands.dispatch({&shaders::combine, threads}, {ceil_div(sets.ups.width, threads), wave.rows},
                      CombineArgs{.gates = gates.address(),
                                  .ups = ups.address(),
                                  .target = wave.output.address(),
                                  .gate_stride = gates.stride,
                                  .up_stride = ups.stride,
                                  .target_stride = wave.output.stride,
                                  .width = sets.ups.width,
                                  .splits = 1,
                                  .activation = wave.activation});
  });
}

void Lora::add_to_output(Commands& commands, const Table& table, const Product& product, int first_row,
                         int choices) const {
  const LoraArgs args{.factors = table.factors,
                      .slots = slot_addresses_,
                      .slot_of_row = slot_of_row_ + first_row * kWordBytes,
                      .experts = product.routing == nullptr ? 0 : product.routing->experts,
                      .source = product.input.address(),
                      .norm_weight = product.norm.weight,
                      .row_factors = product.factors,
                      .lows = lows_.address,
                      .target = product.output.address(),
                      .source_stride = product.input.stride,
                      .target_stride = product.output.stride,
                      .divisor = product.divisor,
                      .choices = choices,
                      .count = table.count,
                      .max_rank = table.max_rank,
                      .normalizes = product.norm.enabled,
                      .epsilon = product.norm.epsilon};
  const int bf16 = layout_.codes == CodeKind::bf16 ? 1 : 0;
  // Few rows would leave most of the GPU idle.
  const int ranks = product.rows * table.max_rank < 4 * gpu_.traits().units ? 1 : 4;
  commands.spend(int64_t{product.rows} * table.count * table.max_rank * (table.max_inputs + table.max_outputs) * 4);
  commands.dispatch({&shaders::lora_shrink, gpu_.threads(table.max_inputs <= 1024 ? 64 : 256), {bf16, ranks}},
                    {ceil_div(table.max_rank, ranks), product.rows, table.count}, args);
  const int threads = gpu_.threads(64);
  commands.dispatch({&shaders::lora_expand, threads, {bf16}},
                    {ceil_div(table.max_outputs, int64_t{4} * threads), product.rows, table.count}, args);
}

}  // namespace nibble::vulkan
