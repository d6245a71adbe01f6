#version 460
// Joins the splits of one head of one row. A thread takes four dimensions.
#include "common.glsl"
#include "formulas.glsl"
#include "attention.glsl"

// Loading a batch before using any of it overlaps the waits.
const int kBatch = kSoftware != 0 ? 2 : 16;

void main() {
  layer = AttentionLayers(args.layer).at[0];
  int head = workgroup().x;
  int item = workgroup().y;
  int row = mapped(args.items, item);
  for (int four = thread_index(); 4 * four < layer.value_dim; four += kThreads) {
    float largest = kLowest;
    float total = 0;
    vec4 sums = vec4(0);
    for (int first = 0; first < args.splits; first += kBatch) {
      vec2 softmaxes[kBatch];
      vec4 values[kBatch];
      float earlier = largest;
      [[unroll]] for (int i = 0; i < kBatch; ++i) {
        int place = partial_place(item, head, min(first + i, args.splits - 1));
        softmaxes[i] = Float4s(args.partials).at[place].xy;
        values[i] = Float4s(args.partials).at[place + 1 + four];
        largest = max(largest, softmaxes[i].x);
      }
      total *= exp(earlier - largest);
      sums *= exp(earlier - largest);
      [[unroll]] for (int i = 0; i < kBatch; ++i) {
        float weight = first + i < args.splits ? exp(softmaxes[i].x - largest) : 0;
        total += weight * softmaxes[i].y;
        sums += weight * values[i];
      }
    }
    write_outputs(row, head, four, sums * output_factor(head, largest, total));
  }
}
