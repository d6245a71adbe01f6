#include "backend/cuda/kernels/recurrent/chunk_layout.h"
#include "backend/cuda/kernels/recurrent/state.cuh"

// A recurrent layer from the projection to the output in one kernel, which reads and writes the state once. A block
// takes one value head of one sequence, and each warp a tile. They arrive while the projection still runs.
namespace nibble::cuda {
namespace {

constexpr int kWarps = kMaxStateValueDim / kTileColumns;
constexpr int kThreads = kWarps * kWarpLanes;

// A head's k, q and v for one token, padded with zeros.
template <int kKeyDims>
struct Token {
  static constexpr int kChannels = 2 * kKeyDims + kMaxStateValueDim;
  alignas(kChunkBytes) float values[kChannels];

  __device__ __forceinline__ float2 pair(int at) const { return *reinterpret_cast<const float2*>(values + at); }
  __device__ __forceinline__ float2 key(int i) const { return pair(8 * i + lane_index() % 4 * 2); }
  __device__ __forceinline__ float2 query(int i) const { return pair(kKeyDims + 8 * i + lane_index() % 4 * 2); }

  __device__ __forceinline__ float factor(const RecurrentMath& math, bool query) const {
    float squares = 0;
#pragma unroll
    for (int at = 0; at < kKeyDims; at += kWarpLanes) {
      const float value = values[(query ? kKeyDims : 0) + at + lane_index()];
      squares += value * value;
    }
    return unit_factor(math, warp_sum(squares), query);
  }
};

// Gives y for the lane's two columns.
template <int kKeyDims>
__device__ __forceinline__ float2 advance(StateTile<kKeyDims>& tile, const Token<kKeyDims>& token, float2 value,
                                          const RecurrentMath& math, float decay, float strength) {
  const float key_factor = token.factor(math, false);
  const float query_factor = token.factor(math, true);
  const auto down_columns = [&](const auto& factors) {
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kKeyDims / 8; ++i) {
      const float2 pair = factors(i);
#pragma unroll
      for (int at = 0; at < 4; ++at) sums[at] = fmaf(tile.values[i][at], at % 2 == 0 ? pair.x : pair.y, sums[at]);
    }
    return float2{quad_sum(sums[0] + sums[1]), quad_sum(sums[2] + sums[3])};
  };
  if (math.delta()) {
    const float2 recalled = down_columns([&](int i) { return token.key(i); });
    value = {value.x - decay * key_factor * recalled.x, value.y - decay * key_factor * recalled.y};
  }
  const float gains[] = {value.x * strength * key_factor, value.y * strength * key_factor};
  const float2 y = down_columns([&](int i) {
    const float2 key = token.key(i);
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      tile.values[i][at] = fmaf(at % 2 == 0 ? key.x : key.y, gains[at / 2], decay * tile.values[i][at]);
    }
    return token.query(i);
  });
  return {y.x * query_factor, y.y * query_factor};
}

template <int kKeyDims>
__global__ void __launch_bounds__(kThreads, kKeyDims < kMaxStateKeyDim ? 2 : 1)
    by_token_kernel(const __grid_constant__ Recurrent layer) {
  constexpr int kChannels = Token<kKeyDims>::kChannels;
  constexpr int kRounds = divide_up(kChannels, kThreads);
  auto& channels = as<Channel[kChannels]>(dynamic_shared());  // with no column if the head has no such one
  __shared__ float4* new_histories[kChannels];                // null unless this block writes them
  __shared__ Token<kKeyDims> token;
  __shared__ float2 update;
  __shared__ float ys[kMaxStateValueDim];
  allow_next_kernel();
  warm_arguments(layer);
  const RecurrentMath& math = layer.math;
  const int head = static_cast<int>(blockIdx.x);
  const StateSequence sequence{layer, static_cast<int>(blockIdx.y)};
  const SequenceView& view = sequence.view;
  const bool has_tile = warp_index() < layer.layout.head_tiles;
  const int tile_index = head * layer.layout.head_tiles + min(warp_index(), layer.layout.head_tiles - 1);
  if (view.rows == 0) return await_earlier_kernels();
  float4* after = sequence.block(StateTable::after, tile_index);

  const int ratio = small_quotient(math.value_heads, math.key_heads);
  const int key_head = small_quotient(head, ratio);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int index = round * kThreads + thread_index();
    if (index >= kChannels) break;
    const int part = index / kKeyDims;
    const int dim = index % kKeyDims;
    Channel channel{.at = {kAbsent}};
    float4* history = nullptr;
    if (dim < (part < 2 ? math.key_dim : math.value_dim)) {
      channel.open(sequence, part_columns(math, part, key_head, head), dim);
      // One token replaces only an input that no other block needs any more.
      if (view.rows == 1 && (part == 2 || head == key_head * ratio)) {
        history = &sequence.history(StateTable::after, channel.at.channel);
      }
    }
    channels[index] = channel;
    new_histories[index] = history;
  }
  const bool finishes = warp_index() == kWarps - 1;
  if (finishes) {
    for (const float* values : {layer.log_rates, layer.step_bias}) warm_line(values + head);
  }
  const float skip = layer.skips == nullptr ? 0 : layer.skips[head];
  // Any sooner, and the small loads above would wait behind these.
  StateTile<kKeyDims> tile(sequence, tile_index, has_tile);
  await_earlier_kernels();

  for (int position = view.first_position; position < view.end(); ++position) {
    const int row = view.row_of(position);
    const auto index_of = [](int round) { return round * kThreads + thread_index(); };
    float inputs[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int column = index_of(round) < kChannels ? channels[index_of(round)].at.column : kAbsent;
      inputs[round] = column == kAbsent ? 0 : load(layer.projected, row, column);
    }
    HeadOutput output;
    if (finishes) {
      warm_line(layer.gates.at(row, min(lane_index() * 8, math.gates_width() - 1)));
      output.read_gates(layer, row, head);
      const StateUpdate own = sequence.update(head, position);
      update = {expf(own.log_decay), own.strength};
    }
#pragma unroll
    for (int round = 0; round < kRounds && index_of(round) < kChannels; ++round) {
      Channel& channel = channels[index_of(round)];
      token.values[index_of(round)] = channel.advance(position, inputs[round]);
      if (new_histories[index_of(round)] == nullptr) continue;
      *new_histories[index_of(round)] = channel.history;
      if (view.snapshot_end != 0) sequence.history(StateTable::snapshot, channel.at.channel) = channel.history;
    }
    __syncthreads();
    if (has_tile) {
      const int col = warp_index() * kTileColumns + lane_index() / 4 * 2;
      const float2 value = token.pair(2 * kKeyDims + col);
      const float2 y = advance(tile, token, value, math, update.x, update.y);
      if (lane_index() % 4 < 2) {
        ys[col + lane_index() % 4] = lane_index() % 4 == 0 ? y.x + skip * value.x : y.y + skip * value.y;
      }
      if (position + 1 == view.snapshot_end) tile.save(layer, sequence.block(StateTable::snapshot, tile_index));
      if (position + 1 == view.kept_end()) tile.save(layer, after);
    }
    __syncthreads();
    if (finishes) output.write(layer, row, head, [&](int dim) { return ys[dim]; });
  }
}

__global__ void __launch_bounds__(kThreads) save_histories_kernel(const __grid_constant__ Recurrent layer) {
  begin_kernel();
  const RecurrentMath& math = layer.math;
  const int at = static_cast<int>(blockIdx.x) * kThreads + thread_index();
  if (at >= math.channels()) return;
  const int part = min(at / math.key_width(), 2);
  const int within = at - part * math.key_width();
  const int dims = part < 2 ? math.key_dim : math.value_dim;
  const int head = within / dims;
  const StateSequence sequence{layer, layer.step.decoding + layer.step.prompts - 1 - static_cast<int>(blockIdx.y)};
  if (sequence.view.rows <= 1) return;
  Channel channel;
  channel.open(sequence, part_columns(math, part, head, head), within % dims);
  const auto history_at = [&](int end) {
    const auto input = [&](int slot) { return channel.input(sequence, history_position(kMaxTaps, slot, end)); };
    return float4{input(0), input(1), input(2), input(3)};
  };
  const SequenceView& view = sequence.view;
  if (view.snapshot_end != 0) {
    sequence.history(StateTable::snapshot, channel.at.channel) = history_at(view.snapshot_end);
  }
  sequence.history(StateTable::after, channel.at.channel) = history_at(view.kept_end());
}

}  // namespace

void recur_by_token(Launcher& launcher, const Recurrent& recurrent, bool prompts_too) {
  const dim3 blocks(recurrent.math.value_heads, recurrent.step.decoding + (prompts_too ? recurrent.step.prompts : 0));
  const int key_dims = ChunkLayout(recurrent.math).key_dims;
  const int shared_bytes = (2 * key_dims + kMaxStateValueDim) * int{sizeof(Channel)};
  launcher.launch(key_dims == kMaxStateKeyDim ? by_token_kernel<kMaxStateKeyDim> : by_token_kernel<kMaxStateKeyDim / 2>,
                  {blocks, kThreads, shared_bytes}, recurrent);
}

void save_histories(Launcher& launcher, const Recurrent& recurrent) {
  const StepView& step = recurrent.step;
  const dim3 blocks(divide_up(recurrent.math.channels(), kThreads),
                    step.prompts + (step.width > 1 ? step.decoding : 0));
  if (blocks.y == 0) return;
  launcher.launch(save_histories_kernel, {blocks, kThreads}, recurrent);
}

}  // namespace nibble::cuda
