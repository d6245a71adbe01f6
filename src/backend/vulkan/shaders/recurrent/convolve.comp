#version 460
// The causal convolution and SiLU, for one head of one row's q, k or v. A value head also gets its state's update.
#include "common.glsl"
#include "formulas.glsl"
#include "recurrent.glsl"

void write_update(int row, int head, bool absorbed) {
  int run = layer.by_key_head != 0 ? ratio() : layer.value_heads;
  int first = row * args.gates_stride + (layer.delta != 0 ? head / run * run : 0) + head;
  Floats gates = Floats(args.gates);
  float step = softplus(gates.at[first + layer.delta * run] + Floats(layer.step_bias).at[head]);
  step = clamp(step, layer.min_step, layer.max_step);
  // The errors of a decay near 1 add up over its long memory.
  float log_decay = -exp(Floats(layer.log_rates).at[head]) * step;
  float decay = log_decay < -0.5 ? exp(log_decay) : 1 + exp_minus_one(log_decay);
  int place = row * convolved_stride() + channels() + 2 * head;
  Floats(args.convolved).at[place] = absorbed ? 1 : decay;
  Floats(args.convolved).at[place + 1] = absorbed ? 0 : layer.delta != 0 ? sigmoid(gates.at[first]) : step;
}

void main() {
  layer = RecurrentLayers(args.layer).at[0];
  int row = workgroup().y;
  SequenceView sequence = SequenceViews(args.sequences).at[Ints(args.sequence_of_row).at[row]];
  int position = sequence.first_position + row - sequence.first_row;
  int value_head = workgroup().x - 2 * layer.key_heads;
  int first = value_head < 0 ? workgroup().x * layer.key_dim : 2 * key_width() + value_head * layer.value_dim;
  int end = first + (value_head < 0 ? layer.key_dim : layer.value_dim);
  Floats convolved = Floats(args.convolved);

  float squares = 0;
  for (int channel = first + thread_index(); channel < end; channel += kThreads) {
    float sum = value_or(layer.filter_bias, channel, 0);
    for (int tap = 0; tap < layer.taps; ++tap) {
      sum += Floats(layer.filters).at[tap * channels() + channel] *
             convolution_input(sequence, position - (layer.taps - 1) + tap, channel);
    }
    sum *= sigmoid(sum);
    squares += sum * sum;
    convolved.at[row * convolved_stride() + channel] = sum;
  }
  if (value_head >= 0) {
    if (thread_index() == 0) write_update(row, value_head, position < sequence.absorbed);
  } else if (layer.delta != 0) {
    float factor = inversesqrt((workgroup_sum(squares) + 1e-6) * (workgroup().x < layer.key_heads ? layer.key_dim : 1));
    for (int channel = first + thread_index(); channel < end; channel += kThreads) {
      convolved.at[row * convolved_stride() + channel] *= factor;
    }
  }
}
