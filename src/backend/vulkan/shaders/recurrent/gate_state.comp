#version 460
// Normalizes and gates one head of a recurrent layer's output, in place.
#include "common.glsl"
#include "formulas.glsl"
#include "recurrent.glsl"

void main() {
  layer = RecurrentLayers(args.layer).at[0];
  int head = workgroup().x;
  int row = workgroup().y;
  int first = row * args.target_stride + head * layer.value_dim;
  Floats target = Floats(args.target);
  float factor = 1;
  if (layer.norm.enabled != 0) {
    float squares = 0;
    for (int dim = thread_index(); dim < layer.value_dim; dim += kThreads) {
      squares += target.at[first + dim] * target.at[first + dim];
    }
    factor = inversesqrt(workgroup_sum(squares) / layer.value_dim + layer.norm.epsilon);
  }
  int first_gate = row * args.projected_stride + column_of(2 * key_width() + head * layer.value_dim) +
                   (layer.by_key_head != 0 ? ratio() : layer.value_heads) * layer.value_dim;
  for (int dim = thread_index(); dim < layer.value_dim; dim += kThreads) {
    float gate = Floats(args.projected).at[first_gate + dim];
    target.at[first + dim] *=
        factor * value_or(layer.norm.weight, dim, 1) * sigmoid(gate) * (layer.sigmoid_gate != 0 ? 1 : gate);
  }
}
