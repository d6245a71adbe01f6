#version 460
// Makes one row of a sequence's rows. A thread takes a column.
#include "common.glsl"

PUSHED(PoolArgs, source)

// Pooling, in its order.
const int kFirst = 0;
const int kLast = 1;
const int kMean = 2;

void main() {
  int col = workgroup().x * kThreads + thread_index();
  if (col >= args.width) return;
  int last = Ints(args.output_rows).at[workgroup().y];
  int first = args.kind == kLast ? last : RowViews(args.rows).at[last].first_row;
  if (args.kind == kFirst) last = first;
  float result = Floats(args.source).at[first * args.source_stride + col];
  for (int row = first + 1; row <= last; ++row) {
    float value = Floats(args.source).at[row * args.source_stride + col];
    if (args.kind == kMean) {
      result += value;
    } else if (value > result || !is_finite(value)) {
      result = value;
    }
  }
  Floats(args.target).at[workgroup().y * args.width + col] = args.kind == kMean ? result / (last - first + 1) : result;
}
