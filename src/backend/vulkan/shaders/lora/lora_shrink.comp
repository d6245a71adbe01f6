#version 460
// low = A norm(x). A workgroup takes a few ranks, which share the loads of the input.
#include "lora.glsl"

layout(constant_id = 4) const int kRanks = 1;

void main() {
  int first_rank = workgroup().x * kRanks;
  if (!find_factors() || first_rank >= factors.rank) return;
  int start = workgroup().y / args.divisor * args.source_stride;
  float sums[kRanks];
  [[unroll]] for (int k = 0; k < kRanks; ++k) sums[k] = 0;
  float squares = 0;
  for (int four = thread_index(); 4 * four < factors.inputs; four += kThreads) {
    bvec4 present = lessThan(4 * four + ivec4(0, 1, 2, 3), ivec4(factors.inputs));
    vec4 values = mix(vec4(0), Float4s(args.source).at[start / 4 + four], present);
    squares += dot(values, values);
    [[unroll]] for (int i = 0; i < 4; ++i) {
      values[i] *= value_or(args.norm_weight, min(4 * four + i, factors.inputs - 1), 1);
    }
    [[unroll]] for (int k = 0; k < kRanks; ++k) {
      int rank = min(first_rank + k, factors.rank - 1);
      sums[k] += dot(values, factor_at(factors.a_offset, rank * (factors.a_stride / 4) + four));
    }
  }
  float factor = value_or(args.row_factors, workgroup().y, 1);
  if (args.normalizes != 0) factor *= inversesqrt(workgroup_sum(squares) / factors.inputs + args.epsilon);
  [[unroll]] for (int k = 0; k < kRanks; ++k) {
    float low = workgroup_sum(sums[k]) * factor;
    if (thread_index() == 0 && first_rank + k < factors.rank) Floats(args.lows).at[low_at(first_rank + k)] = low;
  }
}
