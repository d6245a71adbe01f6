#include "backend/cuda/kernels/recurrent/chunk_layout.h"
#include "backend/cuda/kernels/recurrent/state.cuh"

// A recurrent layer from the projection to the output in one kernel, which reads and writes the state once. A block
// takes one value head of one sequence, and each warp a tile. They arrive while the projection still runs.
//
// A block's start is a long chain of trips to memory. So when there are more blocks than can run at once, and each has
// one token, a block takes several value heads of one key head, one after another.
namespace nibble::cuda {
namespace {

constexpr int kWarps = kMaxStateValueDim / kTileColumns;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kMaxBlockHeads = 4;

struct TokenArgs {
  Recurrent layer;
  int heads;  // of a block
};

constexpr int channel_count(int key_dims, int heads) { return 2 * key_dims + heads * kMaxStateValueDim; }

// A block's k, q and each v for one token, padded with zeros.
template <int kKeyDims>
struct Token {
  static constexpr int kChannels = channel_count(kKeyDims, kMaxBlockHeads);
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

struct HeadUpdate {
  float decay;
  float strength;
  float skip;
};

template <int kKeyDims>
struct StaticShared {
  Token<kKeyDims> token;
  float4* new_histories[Token<kKeyDims>::kChannels];
  HeadUpdate updates[kMaxBlockHeads];
  float ys[kMaxBlockHeads][kMaxStateValueDim];
};

// Gives y for the lane's two columns.
template <int kKeyDims>
__device__ __forceinline__ float2 advance(StateTile<kKeyDims>& tile, const Token<kKeyDims>& token, float2 value,
                                          const RecurrentMath& math, const HeadUpdate& update) {
  const float decay = update.decay;
  const float2 skipped{update.skip * value.x, update.skip * value.y};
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
  const float gains[] = {value.x * update.strength * key_factor, value.y * update.strength * key_factor};
  const float2 y = down_columns([&](int i) {
    const float2 key = token.key(i);
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      tile.values[i][at] = fmaf(at % 2 == 0 ? key.x : key.y, gains[at / 2], decay * tile.values[i][at]);
    }
    return token.query(i);
  });
  return {y.x * query_factor + skipped.x, y.y * query_factor + skipped.y};
}

// Gives where the channel's new history goes, if this block is to write it.
template <int kKeyDims>
__device__ __forceinline__ float4* open_channel(const StateSequence& sequence, int first_head, int index,
                                                Channel& channel) {
  const RecurrentMath& math = sequence.layer.math;
  const int ratio = small_quotient(math.value_heads, math.key_heads);
  const int key_head = small_quotient(first_head, ratio);
  const int part = min(index / kKeyDims, 2);
  const int dim = index % (part < 2 ? kKeyDims : kMaxStateValueDim);
  if (dim >= (part < 2 ? math.key_dim : math.value_dim)) return nullptr;
  const int head = first_head + (index - 2 * kKeyDims) / kMaxStateValueDim;
  channel.open(sequence, part_columns(math, part, key_head, head), dim);
  // One token replaces only an input that no other block needs any more.
  const bool writes = sequence.view.rows == 1 && (part == 2 || first_head == key_head * ratio);
  return writes ? &sequence.history(StateTable::after, channel.at.channel) : nullptr;
}

template <int kKeyDims>
__global__ void __launch_bounds__(kThreads, kKeyDims < kMaxStateKeyDim ? 2 : 1)
    by_token_kernel(const __grid_constant__ TokenArgs args) {
  constexpr int kChannels = Token<kKeyDims>::kChannels;
  constexpr int kRounds = divide_up(kChannels, kThreads);
  auto* channels = &as<Channel>(dynamic_shared());  // with no column if the head has no such one
  __shared__ StaticShared<kKeyDims> shared;
  auto& [token, new_histories, updates, ys] = shared;
  allow_next_kernel();
  warm_arguments(args);
  const Recurrent& layer = args.layer;
  const RecurrentMath& math = layer.math;
  const int first_head = static_cast<int>(blockIdx.x) * args.heads;
  const StateSequence sequence{layer, static_cast<int>(blockIdx.y)};
  const SequenceView& view = sequence.view;
  const int head_tiles = layer.layout.head_tiles;
  const bool has_tile = warp_index() < head_tiles;
  const auto tile_of = [&](int own) { return (first_head + own) * head_tiles + min(warp_index(), head_tiles - 1); };
  if (view.rows == 0) return await_earlier_kernels();
  float4* after = sequence.block(StateTable::after, tile_of(0));

  const auto index_of = [](int round) { return round * kThreads + thread_index(); };
  const auto takes = [&](int round) { return index_of(round) < channel_count(kKeyDims, args.heads); };
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (!takes(round)) break;
    Channel channel{.at = {kAbsent}};
    new_histories[index_of(round)] = open_channel<kKeyDims>(sequence, first_head, index_of(round), channel);
    channels[index_of(round)] = channel;
  }
  // The last warps each finish a head.
  const int finished = kWarps - 1 - warp_index();
  const bool finishes = finished < args.heads;
  const int head = first_head + finished;
  if (finishes) {
    for (const float* values : {layer.log_rates, layer.step_bias}) warm_line(values + head);
    updates[finished].skip = layer.skips == nullptr ? 0 : layer.skips[head];
  }
  // Any sooner, and the small loads above would wait behind these.
  StateTile<kKeyDims> tile(sequence, tile_of(0), has_tile);
  await_earlier_kernels();

  for (int position = view.first_position; position < view.end(); ++position) {
    const int row = view.row_of(position);
    float inputs[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int column = takes(round) ? channels[index_of(round)].at.column : kAbsent;
      inputs[round] = column == kAbsent ? 0 : load(layer.projected, row, column);
    }
    HeadOutput output;
    if (finishes) {
      warm_line(layer.gates.at(row, min(lane_index() * 8, math.gates_width() - 1)));
      output.read_gates(layer, row, head);
      const StateUpdate update = sequence.update(head, position);
      updates[finished].decay = expf(update.log_decay);
      updates[finished].strength = update.strength;
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!takes(round)) break;
      Channel& channel = channels[index_of(round)];
      token.values[index_of(round)] = channel.advance(position, inputs[round]);
      if (new_histories[index_of(round)] == nullptr) continue;
      *new_histories[index_of(round)] = channel.history;
      if (view.snapshot_end != 0) sequence.history(StateTable::snapshot, channel.at.channel) = channel.history;
    }
    __syncthreads();
#pragma unroll 1
    for (int own = 0; has_tile && own < args.heads; ++own) {
      if (own > 0) {
        tile = {sequence, tile_of(own), true};
        after = sequence.block(StateTable::after, tile_of(own));
      }
      // Any sooner, and the L2 cache would drop some before their turn.
      if (own + 1 < args.heads && view.absorbed != 0 && lane_index() == 0) {
        prefetch_bulk(sequence.block(StateTable::before, tile_of(own + 1)), layer.layout.block_floats() * 4);
      }
      const int col = warp_index() * kTileColumns + lane_index() / 4 * 2;
      const float2 value = token.pair(channel_count(kKeyDims, own) + col);
      const float2 y = advance(tile, token, value, math, updates[own]);
      if (lane_index() % 4 < 2) ys[own][col + lane_index() % 4] = lane_index() % 4 == 0 ? y.x : y.y;
      if (position + 1 == view.snapshot_end) tile.save(layer, sequence.block(StateTable::snapshot, tile_of(own)));
      if (position + 1 == view.kept_end()) tile.save(layer, after);
    }
    __syncthreads();
    if (finishes) output.write(layer, row, head, [&](int dim) { return ys[finished][dim]; });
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
  const RecurrentMath& math = recurrent.math;
  const StepView& step = recurrent.step;
  const int sequences = step.decoding + (prompts_too ? step.prompts : 0);
  const bool one_token = sequences == step.decoding && step.width == 1;
  const bool crowded = sequences * math.value_heads > 2 * launcher.limits().multiprocessors;
  const int key_dims = ChunkLayout(math).key_dims;
  const auto shared_bytes = [&](int heads) { return channel_count(key_dims, heads) * int{sizeof(Channel)}; };
  const int room = launcher.limits().half_shared_bytes() - int{sizeof(StaticShared<kMaxStateKeyDim>)};
  int heads = one_token && crowded ? kMaxBlockHeads : 1;
  while (heads > 1 && (math.value_heads / math.key_heads % heads != 0 || shared_bytes(heads) > room)) --heads;
  launcher.launch(key_dims == kMaxStateKeyDim ? by_token_kernel<kMaxStateKeyDim> : by_token_kernel<kMaxStateKeyDim / 2>,
                  {dim3(math.value_heads / heads, sequences), kThreads, shared_bytes(heads)},
                  TokenArgs{recurrent, heads});
}

void save_histories(Launcher& launcher, const Recurrent& recurrent) {
  const StepView& step = recurrent.step;
  const dim3 blocks(divide_up(recurrent.math.channels(), kThreads),
                    step.prompts + (step.width > 1 ? step.decoding : 0));
  if (blocks.y == 0) return;
  launcher.launch(save_histories_kernel, {blocks, kThreads}, recurrent);
}

}  // namespace nibble::cuda
