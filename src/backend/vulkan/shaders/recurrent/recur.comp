#version 460
// Advances one tile of one head's state through a sequence's rows, a token at a time. The tile stays in registers: a
// few neighbouring lanes share each column.
#include "common.glsl"
#include "recurrent.glsl"

layout(constant_id = 3) const int kKeyStride = 128;

const int kLanes = kThreads / kTileColumns;
const int kOwnRows = kKeyStride / kLanes;

float state[kOwnRows];

float sum_over_lanes(float value) {
  [[unroll]] for (int lanes = 1; lanes < kLanes; lanes *= 2) value += subgroupShuffleXor(value, lanes);
  return value;
}

// Where a thread's rows lie in the block is the same on every device, whatever its lanes.
int state_place(int own) { return thread_index() / kLanes * kKeyStride + own * kLanes + thread_index() % kLanes; }

void keep(Floats block) {
  [[unroll]] for (int own = 0; own < kOwnRows; ++own) block.at[state_place(own)] = state[own];
}

void main() {
  layer = RecurrentLayers(args.layer).at[0];
  SequenceView sequence = SequenceViews(args.sequences).at[workgroup().y];
  int tile = workgroup().x;
  int head = tile / layer.head_tiles;
  int dim = tile % layer.head_tiles * kTileColumns + thread_index() / kLanes;
  int lane = thread_index() % kLanes;
  Floats convolved = Floats(args.convolved);
  Floats before = state_block(sequence, sequence.absorbed == 0 ? kAfter : kBefore, tile);
  [[unroll]] for (int own = 0; own < kOwnRows; ++own) {
    float held = before.at[state_place(own)];
    state[own] = sequence.absorbed == 0 ? 0 : held;
  }

  for (int token = 0; token < sequence.rows; ++token) {
    int row = sequence.first_row + token;
    int start = row * convolved_stride();
    float decay = convolved.at[start + channels() + 2 * head];
    float strength = convolved.at[start + channels() + 2 * head + 1];
    float value = convolved.at[start + 2 * key_width() + head * layer.value_dim + min(dim, layer.value_dim - 1)];
    float keys[kOwnRows];
    float queries[kOwnRows];
    float known = 0;
    [[unroll]] for (int own = 0; own < kOwnRows; ++own) {
      int at = own * kLanes + lane;
      int place = start + head / ratio() * layer.key_dim + min(at, layer.key_dim - 1);
      float key = convolved.at[place + key_width()];
      queries[own] = convolved.at[place];
      keys[own] = at < layer.key_dim ? key : 0;
      state[own] *= decay;
      known += state[own] * keys[own];
    }
    float update = strength * (layer.delta != 0 ? value - sum_over_lanes(known) : value);
    float result = 0;
    [[unroll]] for (int own = 0; own < kOwnRows; ++own) {
      state[own] += keys[own] * update;
      result += state[own] * queries[own];
    }
    result = sum_over_lanes(result);
    if (lane == 0 && dim < layer.value_dim) {
      Floats(args.target).at[row * args.target_stride + head * layer.value_dim + dim] =
          result + value_or(layer.skips, head, 0) * value;
    }
    // Drafts come after the kept end, and so advance only the registers.
    int end = sequence.first_position + token + 1;
    if (end == sequence.kept_end) keep(state_block(sequence, kAfter, tile));
    if (end == sequence.snapshot_end) keep(state_block(sequence, kSnapshot, tile));
  }
}
