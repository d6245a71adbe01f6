#version 460
// RMSNorm, LayerNorm and the residual add. A workgroup takes one run of one row.
#include "common.glsl"

PUSHED(NormArgs, source)

// A thread keeps its first few values, which covers most rows, and asks for them all before it waits for one.
const int kHeld = 6;

void main() {
  int row = workgroup().y;
  int from = mapped(args.row_map, row) * args.source_stride + workgroup().x * args.run;
  int to = row * args.target_stride + workgroup().x * args.run;
  int first_weight = workgroup().x * args.weight_stride;
  Floats source = Floats(args.source);
  Floats target = Floats(args.target);
  int rest = thread_index() + kHeld * kThreads;

  float held[kHeld];
  float weights[kHeld];
  float earlier[kHeld];
  [[unroll]] for (int i = 0; i < kHeld; ++i) {
    int col = min(thread_index() + i * kThreads, args.run - 1);
    held[i] = source.at[from + col];
    weights[i] = value_or(args.weight, first_weight + col, 1);
    earlier[i] = args.accumulate != 0 && thread_index() + i * kThreads < args.run ? target.at[to + col] : 0;
  }
  float scale = value_or(args.scale, 0, 1);

  float mean = 0;
  if (args.centers != 0) {
    for (int col = thread_index(); col < args.run; col += kThreads) mean += source.at[from + col];
    mean = workgroup_sum(mean) / args.run;
  }
  float factor = args.factor;
  if (args.normalizes != 0) {
    float squares = 0;
    [[unroll]] for (int i = 0; i < kHeld; ++i) {
      if (thread_index() + i * kThreads < args.run) squares += (held[i] - mean) * (held[i] - mean);
    }
    for (int col = rest; col < args.run; col += kThreads) {
      float value = source.at[from + col] - mean;
      squares += value * value;
    }
    squares = workgroup_sum(squares);
    if (args.target == 0) {
      if (thread_index() == 0) Floats(args.means).at[row * args.means_stride] = squares * args.factor;
      return;
    }
    factor *= inversesqrt(value_or(args.means, row * args.means_stride, squares / args.run) + args.epsilon);
  }

  [[unroll]] for (int i = 0; i < kHeld; ++i) {
    int col = thread_index() + i * kThreads;
    if (col >= args.run) continue;
    target.at[to + col] = (earlier[i] + (held[i] - mean) * factor * weights[i] + value_or(args.bias, col, 0)) * scale;
  }
  for (int col = rest; col < args.run; col += kThreads) {
    float value = (source.at[from + col] - mean) * factor * value_or(args.weight, first_weight + col, 1);
    target.at[to + col] =
        ((args.accumulate != 0 ? target.at[to + col] : 0) + value + value_or(args.bias, col, 0)) * scale;
  }
}
