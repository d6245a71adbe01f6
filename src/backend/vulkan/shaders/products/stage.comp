#version 460
// Makes a row into a matrix's input: normalized, transformed, in column order and padded with zeros. Halves have too
// little range for activations, so each such row is scaled by a power of two, which the product takes out again.
#include "common.glsl"
#include "formulas.glsl"

PUSHED(StageArgs, matrices)

MatrixView matrix;
int start;
int width;

float weighed(int at) {
  return Floats(args.source).at[start + at] * value_or(args.norm_weight, at, 1) * value_or(matrix.input_factors, at, 1);
}

float column(int col) {
  int wanted = mapped(matrix.column_order, col);
  if (wanted < 0 || wanted >= matrix.inputs) return 0;
  RotationView rotation = matrix.input_rotation;
  if (rotation.size == 0) return weighed(wanted);
  int first = wanted / rotation.size * rotation.size - rotation.before;
  float sum = 0;
  for (int from = max(0, -first); from < min(rotation.size, width - first); ++from) {
    sum += weighed(first + from) * rotation_factor(rotation, from, wanted % rotation.size);
  }
  return sum;
}

vec4 aligned_columns(int four) {
  vec4 values = Float4s(args.source).at[start / 4 + four];
  return args.norm_weight == 0 ? values : values * Float4s(args.norm_weight).at[four];
}

void main() {
  int row = workgroup().x;
  int entry = word_or(args.experts, row, workgroup().y);
  if (entry == kAbsent) return;
  matrix = Matrices(args.matrices).at[entry * args.table_step];
  start = mapped(args.row_map, row / args.divisor) * args.source_stride + matrix.first_input;
  width = matrix.inputs - matrix.input_rotation.before - matrix.input_rotation.after;
  bool aligned = matrix.column_order == 0 && matrix.input_factors == 0 && matrix.input_rotation.size == 0 &&
                 (start | width) % 4 == 0;

  vec4 squares = vec4(0);
  vec4 peaks = vec4(0);
  if (aligned) {
    for (int four = thread_index(); four < width / 4; four += kThreads) {
      vec4 values = Float4s(args.source).at[start / 4 + four];
      squares += values * values;
      peaks = max(peaks, abs(aligned_columns(four)));
    }
  } else {
    for (int at = thread_index(); at < width; at += kThreads) {
      float value = Floats(args.source).at[start + at];
      squares.x += value * value;
      peaks.x = max(peaks.x, abs(weighed(at)));
    }
  }
  float factor = 1;
  if (args.normalizes != 0) factor = inversesqrt(workgroup_sum(dot(squares, vec4(1))) / width + args.epsilon);
  int staged = workgroup().y * args.rows + row;
  if (args.row_scales != 0) {
    // This leaves room for a rotation to gather a whole run in one element.
    float lift = lift_to(7, workgroup_peak(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))));
    if (thread_index() == 0) Floats(args.row_scales).at[staged] = factor / lift;
    factor = lift;
  }

  for (int four = thread_index(); four < matrix.cols / 4; four += kThreads) {
    vec4 values = vec4(0);
    if (!aligned) {
      [[dont_unroll]] for (int at = 0; at < 4; ++at)
        values[at] = column(4 * four + at);
    } else if (four < width / 4) {
      values = aligned_columns(four);
    }
    values *= factor;
    int place = staged * (args.target_stride / 4) + four;
    if (args.row_scales == 0) {
      Float4s(args.target).at[place] = values;
    } else {
      Word2s(args.target).at[place] = uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
    }
  }
}
