#pragma once

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/recurrent/recurrent.h"

// What every recurrent kernel needs: a sequence's state, its convolution, and the way to the output.
namespace nibble::cuda {

struct StateSequence {
  const Recurrent& layer;
  int index;
  SequenceView view = layer.step.sequences[index];

  // PoolShape::offset_of(), whose divisions would be a third of a token's instructions.
  __device__ __forceinline__ float4* block(StateTable table, int number) const {
    const int32_t* pages = layer.step.table(layer.first_table + static_cast<int>(table), index);
    const PoolShape& pool = layer.pool_shape;
    const int slot = small_quotient(layer.first_block + number, layer.slot_blocks);
    const int page = small_quotient(slot, pool.planes);
    const int in_slot = (layer.first_block + number - slot * layer.slot_blocks) * layer.layout.block_floats() * 4;
    const int64_t slots = int64_t{slot - page * pool.planes} * pool.pages + pages[page];
    return &as<float4>(layer.pool + slots * static_cast<int>(pool.slot_bytes) + in_slot);
  }

  // Each channel's history is together, with position p at p % kMaxTaps.
  __device__ __forceinline__ float4& history(StateTable table, int channel) const {
    const int per_block = layer.layout.block_floats() / kMaxTaps;
    const int number = small_quotient(channel, per_block);
    return block(table, layer.layout.tiles + number)[channel - number * per_block];
  }

  // A position that the state has absorbed already changes nothing, and nor does one that the step lacks.
  __device__ __forceinline__ StateUpdate update(int head, int position) const {
    if (position < view.absorbed || position >= view.end()) return {};
    return state_update(layer.math, &as<float>(layer.gates.at(view.row_of(position), 0)), head, layer.log_rates[head],
                        layer.step_bias[head]);
  }
};

// A warp's tile of S, transposed and held as the tensor cores' sums: lane 4g + t has the tile's columns 2g and 2g + 1,
// and rows 8i + 2t and the next. Memory has it in the same order.
template <int kKeyDims>
struct StateTile {
  float values[kKeyDims / 8][4];

  __device__ __forceinline__ StateTile(const StateSequence& sequence, int tile, bool exists) {
    const int rows = exists && sequence.view.absorbed != 0 ? sequence.layer.layout.key_stride : 0;
    const float4* from = sequence.block(StateTable::before, tile) + lane_index();
#pragma unroll
    for (int i = 0; i < kKeyDims / 8; ++i) {
      const float4 four = 8 * i >= rows ? float4{} : __ldcg(from + i * kWarpLanes);
      values[i][0] = four.x;
      values[i][1] = four.y;
      values[i][2] = four.z;
      values[i][3] = four.w;
    }
  }

  __device__ __forceinline__ void save(const Recurrent& layer, float4* block) const {
#pragma unroll
    for (int i = 0; i < kKeyDims / 8; ++i) {
      if (8 * i < layer.layout.key_stride) {
        __stcs(block + i * kWarpLanes + lane_index(), {values[i][0], values[i][1], values[i][2], values[i][3]});
      }
    }
  }
};

// Parts 0, 1 and 2 are a key head's k and q, and a value head's v.
__device__ __forceinline__ HeadColumns part_columns(const RecurrentMath& math, int part, int key_head, int value_head) {
  return part == 0 ? k_columns(math, key_head) : part == 1 ? q_columns(math, key_head) : v_columns(math, value_head);
}

// One channel of the convolution, for one sequence.
struct Channel {
  HeadColumns at;
  float4 history;
  float filter[kMaxTaps];  // a shorter one starts with zeros
  float bias;

  // The history is needed only near the step's first position.
  __device__ __forceinline__ void open(const StateSequence& sequence, HeadColumns head, int dim,
                                       bool needs_history = true) {
    const Recurrent& layer = sequence.layer;
    at = {head.column + dim, head.channel + dim};
    history = needs_history && sequence.view.absorbed != 0 ? __ldcg(&sequence.history(StateTable::before, at.channel))
                                                           : float4{};
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) {
      const int tap = i - (kMaxTaps - layer.math.taps);
      filter[i] = tap < 0 ? 0 : layer.filters[tap * layer.math.channels() + at.channel];
    }
    bias = layer.filter_bias == nullptr ? 0 : layer.filter_bias[at.channel];
  }

  __device__ __forceinline__ float kept(int position) const {
    const float2 pair = (position & 2) == 0 ? float2{history.x, history.y} : float2{history.z, history.w};
    return (position & 1) == 0 ? pair.x : pair.y;
  }

  __device__ __forceinline__ float input(const StateSequence& sequence, int position) const {
    if (position < sequence.view.first_position) return kept(position);
    return load(sequence.layer.projected, sequence.view.row_of(position), at.column);
  }

  // Of the last kMaxTaps inputs.
  __device__ __forceinline__ float convolve(const float* inputs) const {
    float sum = bias;
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) sum = fmaf(filter[i], inputs[i], sum);
    return times_sigmoid(sum, sum);
  }

  // For a channel in shared memory, which takes the input into its history.
  __device__ __forceinline__ float advance(int position, float input) {
    (&history.x)[position & 3] = input;
    float inputs[kMaxTaps];
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) inputs[i] = (&history.x)[(position + 1 + i) & 3];
    return convolve(inputs);
  }
};

// A warp turns one head's y into the output. A lane has every 32nd dimension.
struct HeadOutput {
  static constexpr int kLaneDims = kMaxStateValueDim / kWarpLanes;
  float factors[kLaneDims];

  __device__ __forceinline__ static int dim(int i) { return i * kWarpLanes + lane_index(); }

  __device__ __forceinline__ void read_gates(const Recurrent& layer, int row, int head) {
    const int first = z_column(layer.math, head);
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) {
      const int inside = min(dim(i), layer.math.value_dim - 1);
      const float z = load(layer.projected, row, first + inside);
      factors[i] = times_sigmoid(layer.math.sigmoid_gate ? 1 : z, z) * norm_weight(layer.norm, inside);
    }
  }

  template <class Read>
  __device__ __forceinline__ void write(const Recurrent& layer, int row, int head, const Read& y) const {
    const int dims = layer.math.value_dim;
    float values[kLaneDims];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) {
      values[i] = dim(i) < dims ? y(dim(i)) : 0;
      squares += values[i] * values[i];
    }
    const float factor = norm_factor(layer.norm, warp_sum(squares), dims);
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) {
      if (dim(i) < dims) store(layer.output, row, head * dims + dim(i), values[i] * factor * factors[i]);
    }
  }
};

}  // namespace nibble::cuda
