#version 460
// Finishes what a product could not: adds its splits, rotates its output, and applies the activation.
#include "common.glsl"
#include "formulas.glsl"

PUSHED(CombineArgs, gates)

float summed(Address values, int stride, int col) {
  float sum = 0;
  for (int split = 0; split < args.splits; ++split) {
    sum += Floats(values).at[(split * args.rows + workgroup().y) * stride + col];
  }
  return sum;
}

float finished(Address values, int stride, Address matrices, int entry, int col) {
  if (matrices == 0) return summed(values, stride, col);
  RotationView rotation = Matrices(matrices).at[entry].output_rotation;
  if (rotation.size == 0) return summed(values, stride, col);
  int to = (col + rotation.before) % rotation.size;
  float sum = 0;
  for (int from = 0; from < rotation.size; ++from) {
    sum += summed(values, stride, col + rotation.before - to + from) * rotation_factor(rotation, from, to);
  }
  return sum;
}

void main() {
  int row = workgroup().y;
  int col = workgroup().x * kThreads + thread_index();
  int entry = word_or(args.experts, row, 0);
  if (col >= args.width || entry == kAbsent) return;
  if (args.experts != 0) {
    // Experts may differ in width.
    MatrixView matrix = Matrices(args.gate_matrices).at[entry];
    if (col >= matrix.rows - matrix.output_rotation.before - matrix.output_rotation.after) return;
  }
  int place = row * args.target_stride + col;
  float earlier = args.accumulate != 0 ? Floats(args.target).at[place] : 0;
  float gate = finished(args.gates, args.gate_stride, args.gate_matrices, entry, col);
  float up = args.ups == 0 ? gate : finished(args.ups, args.up_stride, args.up_matrices, entry, col);
  Floats(args.target).at[place] = earlier + activate(args.activation, gate, up);
}
