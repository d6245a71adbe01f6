#version 460
// Reads memory and nothing else, to measure its bandwidth.
#include "common.glsl"

PUSHED(ReadArgs, data)

void main() {
  uvec4 bits = uvec4(0);
  int stride = int(gl_NumWorkGroups.x) * kThreads;
  for (int at = workgroup().x * kThreads + thread_index(); at < args.pieces; at += 4 * stride) {
    [[unroll]] for (int i = 0; i < 4; ++i) bits |= Word4s(args.data).at[min(at + i * stride, args.pieces - 1)];
  }
  // The memory never holds this, but the compiler cannot know.
  if (bits == uvec4(1, 2, 3, 4)) Word4s(args.data).at[0] = bits;
}
