#version 460
// Keeps the convolution's last inputs in a sequence's state, and in any snapshot. A thread takes a channel.
#include "common.glsl"
#include "recurrent.glsl"

void main() {
  layer = RecurrentLayers(args.layer).at[0];
  SequenceView sequence = SequenceViews(args.sequences).at[workgroup().y];
  int channel = workgroup().x * kThreads + thread_index();
  if (channel >= channels()) return;
  // The snapshot comes first, as the state may be written over the one before. A position keeps its row.
  for (int table = sequence.snapshot_end != 0 ? kSnapshot : kAfter; table <= kAfter; ++table) {
    int end = table == kAfter ? sequence.kept_end : sequence.snapshot_end;
    for (int position = end - layer.taps; position < end; ++position) {
      float value = convolution_input(sequence, position, channel);
      history(sequence, table, position, channel).at[0] = value;
    }
  }
}
