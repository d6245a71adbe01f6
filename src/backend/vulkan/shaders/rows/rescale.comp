#version 460
// A RescaleOp. A thread takes a column.
#include "common.glsl"

PUSHED(RescaleArgs, source)

void main() {
  int row = workgroup().y;
  int col = workgroup().x * kThreads + thread_index();
  if (col >= args.width) return;
  float value = Floats(args.source).at[row * args.source_stride + col];
  value = (value - value_or(args.offsets, col, 0)) * value_or(args.factors, col, 1);
  float low = value_or(args.low, 0, value);
  float high = value_or(args.high, 0, value);
  if (args.low != 0 && value < low) value = low;
  Floats(args.target).at[row * args.target_stride + col] = args.high != 0 && value > high ? high : value;
}
