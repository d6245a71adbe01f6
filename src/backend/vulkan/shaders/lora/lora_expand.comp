#version 460
// target += B low. A thread takes four columns.
#include "lora.glsl"

void main() {
  int four = workgroup().x * kThreads + thread_index();
  if (!find_factors() || 4 * four >= factors.outputs) return;
  vec4 sums = vec4(0);
  for (int k = 0; k < factors.rank; ++k) {
    sums += Floats(args.lows).at[low_at(k)] * factor_at(factors.b_offset, k * (factors.b_stride / 4) + four);
  }
  int place = workgroup().y * args.target_stride + factors.first_output + 4 * four;
  [[unroll]] for (int i = 0; i < 4; ++i) {
    if (4 * four + i < factors.outputs) Floats(args.target).at[place + i] += sums[i];
  }
}
