#version 460
// Adds up the results of a row's experts, by their weights. A thread takes a column.
#include "common.glsl"
#include "formulas.glsl"

PUSHED(MixArgs, experts)

void main() {
  int row = workgroup().y;
  int col = workgroup().x * kThreads + thread_index();
  if (col >= args.width) return;
  int place = row * args.target_stride + col;
  float earlier = args.accumulate != 0 ? Floats(args.target).at[place] : 0;
  float sum = 0;
  // Loads that depend on no branch can all be under way at once.
  for (int first = 0; first < args.choices; first += 4) {
    [[unroll]] for (int at = 0; at < 4; ++at) {
      int choice = row * args.choices + min(first + at, args.choices - 1);
      float term = Floats(args.results).at[choice * args.results_stride + col] * value_or(args.weights, choice, 1);
      bool present = Ints(args.experts).at[choice] != kAbsent;
      sum += present && first + at < args.choices ? term : 0;
    }
  }
  if (args.shared_results != 0) {
    sum += sigmoid(Floats(args.shared_logits).at[row * args.logits_stride]) *
           Floats(args.shared_results).at[row * args.shared_stride + col];
  }
  Floats(args.target).at[place] = earlier + sum;
}
